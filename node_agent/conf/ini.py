"""Parses an INI file with oslo.config's grammar, and keeps line numbers.

Errors never quote a line. oslo.config's own errors do, and the line may hold a password.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from oslo_config import iniparser


@dataclass(frozen=True, slots=True)
class Assignment:
    """One `key = value` in a file."""

    path: str
    line: int
    section: str
    """The section's name in lower case, except for DEFAULT."""
    key: str
    value: str
    is_quoted: bool = False
    """Whether the whole value was in one pair of quotes, which have been removed."""

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"


class IniError(Exception):
    """A syntax error in an INI file."""


def files_in(folder: str) -> list[str]:
    names = (name for name in os.listdir(folder) if name.endswith(".conf") and name[0] != ".")
    return [os.path.join(folder, name) for name in sorted(names)]


def parse(path: str, text: str) -> list[Assignment]:
    parser = _Parser(path)
    try:
        parser.parse(parser.track(text.split("\n")))
    except iniparser.ParseError as error:
        raise IniError(f"{path}:{error.lineno}: {error.msg}") from None
    return parser.assignments


class _Parser(iniparser.BaseParser):
    def __init__(self, path: str) -> None:
        self.assignments: list[Assignment] = []
        self._path = path
        self._section: str | None = None
        self._start = 0
        self._line = ""

    def track(self, lines: Iterable[str]) -> Iterator[str]:
        """Yield the lines, noting where each assignment starts.

        The parser reports an assignment only after it has read the next line.
        """
        for number, line in enumerate(lines, 1):
            yield line
            if line.strip() and not line.startswith((" ", "\t")):
                self._start, self._line = number, line.rstrip()

    def new_section(self, section: str) -> None:
        self._section = section if section == "DEFAULT" else section.lower()

    def assignment(self, key: str, value: list[str]) -> None:
        if self._section is None:
            raise IniError(f"{self._path}:{self._start}: an option comes before any [section]")
        text = "\n".join(value)
        is_quoted = any(self._line.endswith(q + text + q) and q not in text for q in "'\"")
        self.assignments.append(
            Assignment(self._path, self._start, self._section, key, text, is_quoted)
        )
