"""What the service offers to others: the HTTP API, and its signs of life."""
