"""Binds GPUs to VFIO."""
