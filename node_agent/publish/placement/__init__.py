"""Keeps this host's provider tree in Placement true to the snapshot."""
