"""Turns signals and history into verdicts and fences. The time is always an argument."""
