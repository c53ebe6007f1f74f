"""Reads libvirt: the backend, its guests, and the node devices as Nova sees them."""
