"""Clients for Placement and Kubernetes, with timeouts, typed replies and clear errors."""
