"""Publishes the GPUs in the Device object that Koordinator schedules from."""
