"""A real Nova, in an environment of its own."""
