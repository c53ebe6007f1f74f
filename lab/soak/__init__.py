"""The real service under faults of every kind."""
