"""Whether a host is fit to join, and whether it is clean to leave."""
