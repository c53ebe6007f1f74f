"""Coverage-guided fuzzing of the parsers that the project has written."""
