"""A QEMU guest with a real kernel, systemd and libvirt. Kernel experiments stay in there."""
