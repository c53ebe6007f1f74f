"""What the service offers to others: the HTTP API."""
