"""placement.json, the service's copy of its provider tree. Losing it costs only a few requests."""

import contextlib

from node_agent.documents import Document
from node_agent.model.errors import AgentError
from node_agent.model.provider import TreeCopy
from node_agent.state.record_file import RecordFile

FILE = "placement.json"


class _Inventory(Document):
    total: int
    max_unit: int
    reserved: int
    min_unit: int
    step_size: int
    allocation_ratio: float


class _Provider(Document):
    uuid: str
    name: str
    parent_uuid: str | None
    generation: int
    traits: set[str]
    inventories: dict[str, _Inventory]


class _Version1(Document):
    providers: list[_Provider]
    modified: str | None
    allocations: dict[str, dict[str, dict[str, int]]]
    traits: set[str]
    classes: set[str]
    standard_traits: set[str]


class TreeCopyFile:
    """Reads and writes the file. No fault of the disk's is worth failing a pass for."""

    def __init__(self, folder: str) -> None:
        self._file = RecordFile(folder, FILE, TreeCopy, {1: _Version1})
        self._saved: TreeCopy | None = None

    def read(self) -> TreeCopy:
        with contextlib.suppress(AgentError):
            return self._file.read()
        return TreeCopy()

    def save(self, copy: TreeCopy) -> None:
        if copy != self._saved:
            with contextlib.suppress(AgentError):
                self._saved = self._file.update(lambda _: copy)
