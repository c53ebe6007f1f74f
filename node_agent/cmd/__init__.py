"""The command line: argument parsing, output and the core's commands."""
