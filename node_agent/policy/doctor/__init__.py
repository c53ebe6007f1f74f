"""Rules that compare the hardware, libvirt, nova.conf and Placement."""
