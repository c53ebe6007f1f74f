"""Everything optional. Each folder is one feature, and service.py lists them."""
