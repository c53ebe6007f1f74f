"""Reads what the agents have published of their hosts, from the cluster or from files."""
