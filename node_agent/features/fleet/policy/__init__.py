"""Plans the eviction of all of a host's guests together."""
