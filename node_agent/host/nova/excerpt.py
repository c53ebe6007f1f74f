"""Cuts nova-compute's files down to their GPU options. Each stays on its line, for the findings."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence

from node_agent import files
from node_agent.conf import ini
from node_agent.conf.ini import Assignment
from node_agent.host.nova import spelling
from node_agent.host.nova.options import Options

_LEFT_OUT = "left-out"
# The further lines of a list of PCI addresses or mdev types.
_ITEMS = re.compile(r"(?:(?:[0-9a-fA-F]{4}:[0-9a-fA-F:]{5}\.[0-7]|nvidia-[0-9]{1,5})(?:, ?|$))+")


def of(contents: Sequence[tuple[str, bytes]]) -> Iterator[tuple[str, bytes]]:
    parsed = [_parse(path, raw) for path, raw in contents]
    options = Options([each for each in parsed if each is not None])
    for (path, raw), assignments in zip(contents, parsed, strict=True):
        text = (
            "this file has a syntax error\n"
            if assignments is None
            else _render(assignments, options)
        )
        has_mark = raw.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        yield path, text.encode("utf-8-sig" if has_mark else "utf-8")


def _parse(path: str, raw: bytes) -> list[Assignment] | None:
    try:
        return ini.parse(path, files.decode(raw))
    except ini.IniError:
        return None


def _render(assignments: Sequence[Assignment], options: Options) -> str:
    lines, section = list[str](), None
    for each in assignments:
        is_option = spelling.is_gpu_option(each.key)
        if not (is_option or spelling.check([each], ())):
            continue
        heading = [] if each.section == section else [f"[{spelling.shown(each.section)}]"]
        lines += [""] * (each.line - 1 - len(heading) - len(lines)) + heading
        key = each.key if re.fullmatch(r"[A-Za-z_-]{1,40}", each.key) else "0"
        expanded = options.expand(each) if is_option else None
        written = expanded.value.replace("$", "$$") if expanded else each.value
        value = _safe(written) if is_option else _LEFT_OUT
        lines += f"{key} = {value}".replace("\n", "\n  ").split("\n")
        section = each.section
    return "".join(f"{each}\n" for each in lines)


def _safe(value: str) -> str:
    """Keep a stray comment or indented line, but not its text, which may be a secret."""
    try:
        json.loads(value)
    except (ValueError, RecursionError):
        first, *rest = value.split("\n")
        first = re.sub(r"(\s[#;]).*", rf"\1 {_LEFT_OUT}", first)
        value = "\n".join(
            (first, *(each if _ITEMS.fullmatch(each) else _LEFT_OUT for each in rest))
        )
    return value
