"""Looks up Nova's options across files and deprecated names, in oslo.config's order."""

import re
from collections.abc import Sequence
from dataclasses import replace

from node_agent.conf.ini import Assignment
from node_agent.model.finding import Code, Finding

Name = tuple[str, str]
"""A section and a key."""

_REFERENCE = re.compile(r"\$(?:(\$)|([A-Za-z_][\w.]*)|\{([A-Za-z_][\w.]*)\})")
_TRUE, _FALSE = ("true", "1", "on", "yes"), ("false", "0", "off", "no")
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
        for file in reversed(self._files):
            for name in map(_normalised, names):
                if name in file:
                    return self._expand(file[name][-1])
        return None

    def every(self, *names: Name) -> list[Assignment]:
        """Return all assignments, file by file, and within a file the oldest name first."""
        found = (each for file in self._files for n in names[::-1] for each in file.get(n, ()))
        return [*filter(None, map(self._expand, found))]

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

    def _expand(self, source: Assignment) -> Assignment | None:
        if all(found[1] for found in _REFERENCE.finditer(source.value)):
            return replace(source, value=source.value.replace("$$", "$"))
        message = f"{source.place}: {source.key} refers to another option, which is not followed."
        remedy = "Write the value out, or $$ for a $."
        self.findings.append(Finding(Code.NOVA_NOT_CHECKED, None, message, remedy))
        return None


def _normalised(name: Name) -> Name:
    section, key = name
    return section if section == "DEFAULT" else section.lower(), key
