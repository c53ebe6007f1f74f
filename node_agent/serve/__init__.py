"""The running service: its HTTP API, its probes and its systemd integration."""
