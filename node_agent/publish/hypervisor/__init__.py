"""Keeps this host's Hypervisor object in sync with the snapshot."""
