"""Sessions with Placement and Kubernetes: timeouts, typed replies and clear failures."""
