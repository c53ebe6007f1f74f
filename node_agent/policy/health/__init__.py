"""From signals and history to verdicts and fences. The time is always an argument."""
