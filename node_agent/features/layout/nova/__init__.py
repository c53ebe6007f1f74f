"""What a restart of nova-compute touches: its file, its process, Placement and the Leases."""
