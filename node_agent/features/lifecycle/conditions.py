"""The conditions that answer the operator."""

ONBOARDED, EVICTABLE, DECOMMISSIONED = "GPUOnboarded", "GPUEvictable", "GPUDecommissioned"
STOP_START = "GPUStopStartRequired"
"""This one is set on an Eviction alone."""
