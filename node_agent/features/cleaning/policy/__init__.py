"""Which cards are cleaned, how they are reset, and whether they pass."""
