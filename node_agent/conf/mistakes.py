"""Finds and describes mistakes in options' values. No message quotes a value."""

import re
from itertools import pairwise

from oslo_config import cfg

from node_agent.conf import credentials
from node_agent.conf.ini import Assignment
from node_agent.model.errors import BadInput
from node_agent.model.text import one_line, without_secrets

SEE_SAMPLE = "node-agent.conf.sample describes every option."

_COMMENT = re.compile(r"(^|\s)[#;]|#\s")
_STRAY_SECRET = re.compile(
    r"://[^\s/:@]*:\S*@"  # A password in an address.
    rf"|(?<![\w.])\w*({credentials.SECRET_WORDS})\s*="  # Another line that was joined to this one.
    rf"|\$\{{?[\w.]*({credentials.SECRET_WORDS})\b"  # A reference to a secret option.
)
_QUOTED = r"""(?<!regex )(?<!\w)('([^'\\]|\\.)*'|"([^"\\]|\\.)*")"""
_REWORDINGS = (
    (r"^could not convert string to float.*", "it is not a number"),
    (r"^invalid literal for int.*", "it is not a whole number"),
    (r"^Unexpected boolean value.*", "it is neither true nor false"),
    (r", but found .*", ""),
    (rf"(^Value )?{_QUOTED}", "the value"),
)


def check(assignment: Assignment) -> None:
    """Refuse text that oslo.config would take as part of the value, though it is not meant so."""
    name, value = assignment.key.replace("-", "_"), assignment.value
    is_secret = credentials.is_secret(name)
    if "\n" in value and (is_secret or not _is_wrapped_list(value)):
        problem = "the indented line under it becomes part of its value"
        remedy = "Remove the indent. Only a list may go on in the next line, after a comma."
    elif is_secret:
        return
    elif not assignment.is_quoted and _COMMENT.search(value):
        problem = "the comment after it becomes part of its value"
        remedy = "Put the comment on a line of its own. If it is no comment, quote the value."
    elif not credentials.is_address(name) and _STRAY_SECRET.search(value):
        problem = "it holds a password or a token, which this option does not take"
        remedy = "Remove it, since the option's value is shown in messages."
    else:
        return
    raise wrong(assignment.section, name, assignment, problem, remedy)


def invalid(section: str, name: str, assignment: Assignment | None, error: Exception) -> BadInput:
    """Return the error for a value that its option's type has rejected."""
    if isinstance(error, cfg.NoSuchOptError | cfg.TemplateSubstitutionError):
        problem = "a $ starts another option's name"
        return wrong(section, name, assignment, problem, "Write $$ for a $.")
    problem = str(error).split("is not valid: ", 1)[-1]
    for pattern, words in _REWORDINGS:
        problem = re.sub(pattern, words, problem, flags=re.DOTALL)
    if assignment:
        problem = without_secrets(problem, [assignment.value])
    return wrong(section, name, assignment, one_line(problem), SEE_SAMPLE)


def wrong(
    section: str, name: str, assignment: Assignment | None, problem: str, remedy: str
) -> BadInput:
    place = f"{assignment.place}: " if assignment else ""
    return BadInput("BadConfiguration", f"{place}[{section}] {name} is wrong: {problem}", remedy)


def _is_wrapped_list(value: str) -> bool:
    """Whether each line break is beside a comma or at the start, and no line is an option."""
    return all(
        (not above or above.endswith(",") or below.startswith(","))
        and not re.match(r"\w+\s+=", below)
        for above, below in pairwise(value.split("\n"))
    )
