"""Reads the GPU options in nova-compute's files as Nova does. Nothing else in them is kept."""
