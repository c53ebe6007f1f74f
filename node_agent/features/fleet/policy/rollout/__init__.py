"""Orders many hosts into waves, each of which can be drained at once."""
