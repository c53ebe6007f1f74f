"""The Agent behind the service, every command and the API, and what a feature gives it."""
