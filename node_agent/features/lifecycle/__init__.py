"""Onboarding and decommissioning."""
