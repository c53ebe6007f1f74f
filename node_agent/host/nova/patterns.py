"""Works out which numbers each regular expression of a device_spec's address matches.

A regular expression can take for ever, and Python cannot interrupt one. So a child process with
limits tries each on all of its field's values, once for each change of nova.conf.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterable
from typing import NamedTuple

CPU_SECONDS = 2

_WALL_SECONDS = 10
_CHILD = f"""
import json, re, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, ({CPU_SECONDS}, {CPU_SECONDS}))
resource.setrlimit(resource.RLIMIT_DATA, (48 << 20, 48 << 20))
for text, highest, width in json.load(sys.stdin):
    try:
        match = re.compile(text).match
    except (re.error, OverflowError, RecursionError):
        print("wrong", flush=True)
        continue
    bits = ("01"[bool(match("%0*x" % (width, n)))] for n in range(highest, -1, -1))
    print(hex(int("".join(bits), 2)), flush=True)
"""


class Pattern(NamedTuple):
    """A regular expression for one field, with that field's highest value and its hex digits."""

    text: str
    highest: int
    width: int


def evaluate(patterns: Iterable[Pattern]) -> dict[Pattern, int | None]:
    """Return a bit mask of the matching values for each pattern, or None for a wrong one.

    A pattern that took too long is left out, and so is each one after it.
    """
    masks: dict[Pattern, int | None] = {}
    rest = []
    for each in dict.fromkeys(patterns):
        if each.text == ".*":
            masks[each] = (2 << each.highest) - 1
        elif len(each.text) == each.width and re.fullmatch("[0-9a-f]+", each.text):
            masks[each] = 1 << int(each.text, 16)
        else:
            rest.append(each)
    for each, line in zip(rest, _run_child(rest) if rest else (), strict=False):
        masks[each] = None if line == b"wrong" else int(line, 16)
    return masks


def _run_child(patterns: list[Pattern]) -> list[bytes]:
    command, given = (sys.executable, "-ISc", _CHILD), json.dumps(patterns).encode()
    try:
        output = subprocess.run(
            command, input=given, capture_output=True, timeout=_WALL_SECONDS
        ).stdout
    except subprocess.TimeoutExpired as error:
        output = error.stdout or b""
    return output.split(b"\n")[:-1]
