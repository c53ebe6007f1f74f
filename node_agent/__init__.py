"""Keeps a hypervisor's GPUs true in the Kubernetes Hypervisor object and in Placement."""

__version__ = "0.1.0"
