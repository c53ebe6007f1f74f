"""Prometheus's own checker of rules and metrics."""

import subprocess
from pathlib import Path

from lab import paths


def promtool(*arguments: str | Path, stdin: str = "") -> None:
    program = paths.program(paths.PROMETHEUS, "promtool")
    done = subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"promtool objects:\n{done.stdout}{done.stderr}")
