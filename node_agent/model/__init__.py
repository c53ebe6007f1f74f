"""Immutable values that every other layer shares. Standard library only."""
