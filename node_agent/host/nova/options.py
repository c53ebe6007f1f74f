"""Looks up Nova's options across files and deprecated names, in oslo.config's order."""

import re
from collections.abc import Sequence
from dataclasses import replace

from node_agent.conf.ini import Assignment
from node_agent.host.nova import references
from node_agent.model.finding import Code, Finding

Name = tuple[str, str]
"""A section and a key."""

_TRUE, _FALSE = ("true", "1", "on", "yes"), ("false", "0", "off", "no")
MOST_ENTRIES = 2048
WONT_START = "nova-compute will not start"


class Options:
    """The options in Nova's files, and the findings about them.

    No finding quotes a value: an indented line joins the one above, and may hold a password.
    """

    def __init__(self, files: Sequence[Sequence[Assignment]]) -> None:
        self.findings: list[Finding] = []
        self._files: list[dict[Name, list[Assignment]]] = []
        for assignments in files:
            by_name: dict[Name, list[Assignment]] = {}
            for each in assignments:
                by_name.setdefault((each.section, each.key), []).append(each)
            self._files.append(by_name)

    def last(self, *names: Name) -> Assignment | None:
        """Return the assignment in the last file that has one. A current name beats an old one."""
        found = self._last_raw(*names)
        return self.expand(found) if found else None

    def every(self, *names: Name) -> list[Assignment]:
        """Return all assignments, file by file, and within a file the oldest name first."""
        found = (each for file in self._files for n in names[::-1] for each in file.get(n, ()))
        return [*filter(None, map(self.expand, found))]

    def flag(self, name: Name) -> bool:
        found = self.last(name)
        if found and found.value and found.value.lower() not in _TRUE + _FALSE:
            message = f"{found.place}: {found.key} is not a boolean, so nova-compute fails on it."
            self.report(Code.NOVA_CONFIG_SYNTAX, found, message, "Write true or false.")
        return bool(found and found.value.lower() in _TRUE)

    def refuse(self, code: Code, source: Assignment, problem: str, remedy: str) -> None:
        """Report a value that keeps nova-compute from starting."""
        message = f"{source.place}: {source.key} {problem}, so {WONT_START}."
        self.report(code, source, message, remedy)

    def is_too_many(self, count: int, source: Assignment) -> bool:
        """Whether an option has more entries than are read, which is then reported."""
        if count > MOST_ENTRIES:
            message = f"{source.place}: {source.key} has more than {MOST_ENTRIES} entries in all."
            remedy = "Leave out those for other hosts, or match several devices with one entry."
            self.findings.append(Finding(Code.NOVA_NOT_CHECKED, None, message, remedy))
        return count > MOST_ENTRIES

    def report(self, code: Code, source: Assignment, message: str, remedy: str) -> None:
        """Add a finding, with a hint about any mistake that is hard to see in the file."""
        if "\N{NO-BREAK SPACE}" in source.value:
            message += " It has a no-break space, as text pasted from a web page does."
        if re.search(r"\s[#;]", source.value):
            message += " A comment after a value counts as part of it."
        if "\n" in source.value:
            message += " The indented lines below it count as part of it."
        self.findings.append(Finding(code, None, message, remedy))

    def ignored(self, source: Assignment, why: str, remedy: str) -> None:
        message = f"{source.place}: Nova ignores {why}."
        self.findings.append(Finding(Code.NOVA_OPTION_IGNORED, None, message, remedy))

    def _last_raw(self, *names: Name) -> Assignment | None:
        for file in reversed(self._files):
            for name in map(_normalised, names):
                if name in file:
                    return file[name][-1]
        return None

    def expand(self, source: Assignment) -> Assignment | None:
        def look_up(section: str, key: str) -> str | None:
            found = self._last_raw((section, key))
            return found.value if found else None

        remedy = "Write the value out, or $$ for a $."
        try:
            return replace(source, value=references.expand(source.value, source.section, look_up))
        except references.BadReferenceError as error:
            message = f"{source.place}: {source.key} {error}, so nova-compute fails on it."
            self.findings.append(Finding(Code.NOVA_CONFIG_SYNTAX, None, message, remedy))
        except references.UnknownValueError as error:
            message = f"{source.place}: {source.key} {error}."
            self.findings.append(Finding(Code.NOVA_NOT_CHECKED, None, message, remedy))
        return None


def _normalised(name: Name) -> Name:
    section, key = name
    return section if section == "DEFAULT" else section.lower(), key
