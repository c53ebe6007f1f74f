"""The publishers. Each compares the snapshot with one outside system, and writes the difference."""
