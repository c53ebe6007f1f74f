"""Keeps this host's Hypervisor object true to the snapshot."""
