"""The types of the conditions that the operator waits for."""

ONBOARDED, EVICTABLE, DECOMMISSIONED = "GPUOnboarded", "GPUEvictable", "GPUDecommissioned"
STOP_START = "GPUStopStartRequired"
"""This condition is set only on an Eviction."""
