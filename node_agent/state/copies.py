"""state.json and its second copy, either of which is enough."""

from pathlib import Path
from typing import NamedTuple

from node_agent.model.errors import AgentError
from node_agent.state import record
from node_agent.state.files import DISK_TROUBLE, CorruptError
from node_agent.state.record import State

STATE_FILE, COPY_FILE = "state.json", "state.copy"

_RECOVERED = ".recovered"


class Found(NamedTuple):
    """What the two files hold. One that is missing or corrupt holds None."""

    first: State | None
    second: State | None
    first_is_corrupt: bool = False

    @property
    def state(self) -> State | None:
        return self.first or self.second


class Copies:
    """Reads and writes the two files. The caller holds the state's lock for each change."""

    def __init__(self, folder: Path) -> None:
        self.first = record.state_file(folder / STATE_FILE, folder)
        self._second = self.first.twin(folder / COPY_FILE)

    def load(self, both: bool = False) -> Found:
        """Read state.json, and the copy if that is needed or `both` are wanted."""
        try:
            first, is_corrupt = self.first.load(), False
        except CorruptError:
            first, is_corrupt = None, True
        try:
            second = self._second.load() if both or first is None else None
        except CorruptError:
            second = None
        except (AgentError, OSError):
            if first is None:
                raise
            second = None
        return Found(first, second, is_corrupt)

    def save(self, state: State, found: Found) -> None:
        """Write each file that differs. The copy goes first, so that it is never the older."""
        content = self.first.encode(state)
        for file, held in ((self._second, found.second), (self.first, found.first)):
            try:
                if held != state:
                    file.write_encoded(content)
            except OSError as error:
                if error.errno not in DISK_TROUBLE:
                    raise
                file.overwrite(content)

    def set_aside(self, found: Found) -> None:
        self.first.set_aside(_RECOVERED if found.second else "")

    def corrupt_files(self, recovered: bool) -> list[Path]:
        """Return the files that were set aside, with or without a copy to take their place."""
        return [p for p in self.first.corrupt_copies() if (p.suffix == _RECOVERED) == recovered]
