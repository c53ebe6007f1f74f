"""One module per outside system: compare, then write the difference."""
