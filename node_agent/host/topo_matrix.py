"""Reads saved output of `nvidia-smi topo -m`, raw or pasted."""

import re

from node_agent import files
from node_agent.model.text import one_line
from node_agent.model.topology import SavedLinks

MAX_BYTES = 1 << 20

# Some terminals lose the escape character, and keep the rest.
_ESCAPES = re.compile(r"(?:\x1b|\^\[)?\[[0-9;]{1,9}m")
_GPU = re.compile(r"GPU([0-9]{1,3})")
_CELL = re.compile(r"X|NV[0-9]{1,2}|PIX|PXB|PHB|NODE|SYS|SOC")
_DECORATION = " \t>|#`*\"'"


def read(path: str) -> SavedLinks:
    try:
        return SavedLinks(path, parse(files.read_text(path, MAX_BYTES)))
    except OSError as error:
        cause = error.strerror
    except ValueError as error:
        cause = str(error)
    return SavedLinks(path, problem=f"The NVLinks in {path} cannot be read: {cause}.")


def parse(text: str) -> tuple[tuple[str, ...], ...]:
    rows: dict[int, tuple[int, list[str]]] = {}
    count = 0
    for number, line in enumerate(_ESCAPES.sub("", text).split("\n"), 1):
        first, *rest = line.replace("|", " ").strip(_DECORATION).split() or [""]
        if not (found := _GPU.fullmatch(first)):
            continue
        if not count and first == "GPU0" and not (rest and _CELL.fullmatch(rest[0])):
            count = 1 + sum(bool(_GPU.fullmatch(word)) for word in rest)
        elif count and rest and _CELL.fullmatch(rest[0]):
            _, first_time = rows.setdefault(int(found[1]), (number, rest))
            if first_time != rest:
                raise ValueError(f"line {number} describes {first} a second time")
    if not count:
        raise ValueError("it has no header that starts with GPU0")
    matrix = tuple(_row(index, rows, count) for index in range(count))
    if matrix != tuple(zip(*matrix, strict=True)):
        raise ValueError("its rows and its columns disagree")
    return matrix


def _row(index: int, rows: dict[int, tuple[int, list[str]]], count: int) -> tuple[str, ...]:
    if index not in rows:
        raise ValueError(f"it has no row for GPU{index}")
    number, words = rows[index]
    cells = words[:count] + [""] * (count - len(words))
    for column, cell in enumerate(cells):
        if not _CELL.fullmatch(cell) or (cell == "X") != (column == index):
            raise ValueError(f"line {number} has {one_line(cell, 20)!r} under GPU{column}")
    return tuple(cells)
