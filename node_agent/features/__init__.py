"""The agent's optional parts. Each folder is one feature, and service.py lists them."""
