"""Decisions about NVSwitch partitions."""
