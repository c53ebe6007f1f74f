"""What libvirt knows: the backend, its guests and the devices as Nova sees them."""
