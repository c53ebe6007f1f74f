"""The state that survives a restart, and the locks that guard it."""
