"""Finds nova-compute's last error, where it logs to a file."""

import os
import re
from collections.abc import Sequence

from node_agent import files
from node_agent.conf import ini
from node_agent.host.nova.options import Options
from node_agent.model.text import one_line

_TAIL_BYTES = 1 << 18
_ERROR = re.compile(r" (?:ERROR|CRITICAL) \S+ +(\S.*)")
_TRACEBACK = ("File ", "Traceback ")


def path_in(contents: Sequence[tuple[str, bytes]]) -> str | None:
    """Return the log file that these configuration files name."""
    try:
        options = Options([ini.parse(path, files.decode(raw)) for path, raw in contents])
    except ini.IniError:
        return None
    name = options.last(("DEFAULT", "log_file"))
    folder = options.last(("DEFAULT", "log_dir"))
    if not (name or folder):
        return None
    return os.path.join(folder.value if folder else "", name.value if name else "nova-compute.log")


def size(path: str | None) -> int:
    try:
        return os.path.getsize(path) if path else 0
    except OSError:
        return 0


def last_error(path: str | None, after: int) -> str | None:
    """Return the last line of the last error past this offset. A traceback ends with its cause."""
    end = size(path)
    if not (path and end):
        return None
    try:
        with open(path, "rb") as file:
            file.seek(max(after if after <= end else 0, end - _TAIL_BYTES))
            text = file.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return None
    lines = [line for line in _ERROR.findall(text) if not line.startswith(_TRACEBACK)]
    return one_line(lines[-1], 400) if lines else None
