"""Reads this machine, and never changes it."""
