"""Keeps this host's provider tree in Placement in sync with the snapshot."""
