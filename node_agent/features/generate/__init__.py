"""Generates files."""
