"""A whole OpenStack cloud, with an unmodified nova-compute and a real libvirt in each guest."""
