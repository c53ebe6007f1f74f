"""Options, one module per group, and the loading of configuration files."""
