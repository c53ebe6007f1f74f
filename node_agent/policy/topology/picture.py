"""Draws the tree and the matrix as an SVG, with its own background so that any page can show it."""

from collections.abc import Mapping, Sequence
from html import escape

from node_agent.model.pci import PciAddress
from node_agent.model.topology import Topology
from node_agent.policy.topology.tree import Branch

_MARGIN, _ROW, _COLUMN, _BOX, _CARD, _CELL, _TOP = 20, 44, 164, 140, 250, 44, 76
_INK, _LINE = "#1f2933", "#9aa5b1"
_STATES = {
    "free": "#d6f5dd",
    "picked": "#ffe9a8",
    "busy": "#dbe7f7",
    "fenced": "#fbd5d5",
    "unfit": "#fbd5d5",
    "unknown": "#e4e4e4",
}
_LINKS = {
    "X": "#ffffff",
    "SYS": "#f1f3f5",
    "NODE": "#e0ecf8",
    "PHB": "#c3dcf4",
    "PXB": "#a3cbef",
    "PIX": "#7db7e8",
}
_BONDED = "#a9dfa0"


class _Canvas:
    def __init__(self) -> None:
        self.parts: list[str] = []

    def box(self, x: float, y: float, width: float, height: float, fill: str, stroke: str) -> None:
        self.parts.append(
            f'<rect x="{x:g}" y="{y - height / 2:g}" width="{width:g}" height="{height:g}" rx="4" '
            f'fill="{fill}" stroke="{stroke}"/>'
        )

    def text(
        self, x: float, y: float, text: str, anchor: str = "middle", bold: bool = False
    ) -> None:
        weight = ' font-weight="bold"' if bold else ""
        self.parts.append(
            f'<text x="{x:g}" y="{y + 4:g}" text-anchor="{anchor}"{weight}>{escape(text)}</text>'
        )

    def elbow(self, x: float, y: float, to_x: float, to_y: float) -> None:
        self.parts.append(
            f'<path d="M{x:g} {y:g}h12V{to_y:g}H{to_x:g}" fill="none" stroke="{_LINE}"/>'
        )


def draw(
    title: str, branches: Sequence[Branch], topology: Topology, states: Mapping[PciAddress, str]
) -> str:
    """Return the SVG, in which each GPU's row of the matrix lies beside its leaf of the tree."""
    canvas = _Canvas()
    gpus = [gpu for branch in branches for gpu in branch.leaves()]
    numbers = [topology.gpus.index(gpu.address) for gpu in gpus]
    rows = {gpu.address: _TOP + _ROW * index for index, gpu in enumerate(gpus)}
    cards_x = _MARGIN + _COLUMN * max(map(_depth, branches), default=0)
    matrix_x = cards_x + _CARD + _MARGIN
    canvas.text(_MARGIN, 24, title, "start", bold=True)
    for branch in branches:
        _draw_branch(canvas, branch, _MARGIN, cards_x, rows)
    for column, (gpu, number) in enumerate(zip(gpus, numbers, strict=True)):
        y, state = rows[gpu.address], states[gpu.address]
        canvas.box(cards_x, y, _CARD, _ROW - 6, _STATES[state.partition(",")[0]], _LINE)
        canvas.text(
            cards_x + 8, y - 8, f"GPU{number}  {gpu.vendor} {gpu.model}"[:32], "start", bold=True
        )
        canvas.text(cards_x + 8, y + 8, f"{gpu.address}  {state}", "start")
        canvas.text(matrix_x + _CELL * (column + 0.5), _TOP - 32, f"GPU{number}")
        for index, other in enumerate(numbers):
            label, x = topology.links[number][other].label, matrix_x + _CELL * index
            canvas.box(x, y, _CELL, _ROW, _LINKS.get(label, _BONDED), "#ffffff")
            canvas.text(x + _CELL / 2, y, label[:5])
    width, height = matrix_x + _CELL * len(gpus) + _MARGIN, _TOP + _ROW * len(gpus)
    return "\n".join(
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" '
            f'fill="{_INK}">',
            f"<title>{escape(title)}</title>",
            '<rect width="100%" height="100%" fill="#ffffff"/>',
            *canvas.parts,
            "</svg>\n",
        )
    )


def _depth(branch: Branch) -> int:
    return 0 if branch.gpu else 1 + max(map(_depth, branch.children))


def _draw_branch(
    canvas: _Canvas, branch: Branch, x: int, cards_x: int, rows: Mapping[PciAddress, int]
) -> tuple[float, float]:
    """Draw the branch, and return the point at which the line from its parent ends."""
    if branch.gpu:
        return cards_x, rows[branch.gpu.address]
    ends = [_draw_branch(canvas, child, x + _COLUMN, cards_x, rows) for child in branch.children]
    y = (ends[0][1] + ends[-1][1]) / 2
    for end in ends:
        canvas.elbow(x + _BOX, y, *end)
    canvas.box(x, y, _BOX, 26, "#f5f7fa", _LINE)
    canvas.text(x + _BOX / 2, y, branch.label)
    return x, y
