"""A feature's own file in the state directory."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

from node_agent.documents import Document
from node_agent.state import locks
from node_agent.state.files import CorruptError, StateFile, give_to_owner_of_folder, reporting

T = TypeVar("T")


class RecordFile(Generic[T]):
    """A versioned file that anyone may read, and that is changed under the state's lock.

    A missing or corrupt file counts as empty. A corrupt one is set aside at the next change.
    """

    def __init__(
        self, folder: str, name: str, kind: type[T], formats: Mapping[int, type[Document]]
    ) -> None:
        """`name` may lead into a subfolder. `kind()` is the empty value."""
        self._folder = Path(folder)
        self._kind = kind
        self.file = StateFile(self._folder / name, kind, formats)

    def read(self) -> T:
        with reporting(self._folder), contextlib.suppress(CorruptError):
            return self.file.load() or self._kind()
        return self._kind()

    def update(self, change: Callable[[T], T]) -> T:
        with locks.holding(self._folder, locks.state_lock(self._folder)), reporting(self._folder):
            try:
                before = self.file.load() or self._kind()
            except CorruptError:
                self.file.set_aside()
                before = self._kind()
            after = change(before)
            if after != before:
                self.file.path.parent.mkdir(mode=0o750, exist_ok=True)
                if self.file.path.parent != self._folder:
                    give_to_owner_of_folder(self.file.path.parent)
                self.file.write(after)
            return after
