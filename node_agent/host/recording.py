"""Reads back what a capture has beside the machine's files: the agent's record, and Nova's."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from node_agent.documents import Document
from node_agent.host.sysroot import Sysroot
from node_agent.model.errors import BadInput
from node_agent.model.nova import Release
from node_agent.model.text import one_line
from node_agent.state.files import MAX_BYTES, CorruptError
from node_agent.state.record import State, state_file

FOLDER = "node-agent-evidence"
STATE = f"{FOLDER}/state.json"
NOVA_FILE = FOLDER + "/nova-{}.conf"

_MOST_NOVA_FILES, _NOVA_FILE_BYTES = 64, 4 << 20


class Manifest(Document, omit_defaults=True):
    """The content of capture.json. Version 1 has only the first two fields."""

    version: int
    agent_version: str = ""
    recorded_at: float | None = None
    """The time of the agent's record, if the capture has one."""
    nova_files: list[str] = []  # noqa: RUF012 - msgspec copies it
    """The path that each of Nova's files had."""
    nova_release: Release | None = None


@dataclass(frozen=True, slots=True)
class Recording:
    """The evidence of a capture. Any other sysroot has none."""

    state: State | None = None
    recorded_at: float = 0
    nova_files: tuple[tuple[str, bytes], ...] = ()
    nova_release: Release | None = None


def read(root: Sysroot) -> Recording:
    if not root.is_dir(FOLDER):
        return Recording()
    from node_agent.host.archive import MANIFEST

    try:
        found = msgspec.json.decode(root.read(MANIFEST, MAX_BYTES), type=Manifest)
        state = (
            state_file(Path(root.origin, STATE)).decode(root.read(STATE, MAX_BYTES))
            if found.recorded_at
            else None
        )
        nova = tuple(
            (one_line(path), root.read(NOVA_FILE.format(number), _NOVA_FILE_BYTES))
            for number, path in enumerate(found.nova_files[:_MOST_NOVA_FILES])
        )
    except (OSError, CorruptError, ValueError, RecursionError, msgspec.DecodeError):
        cause = f"The evidence in the capture {root.origin} is corrupt"
        raise BadInput("ArchiveCorrupt", cause, "Capture the host again.") from None
    return Recording(state, found.recorded_at or 0, nova, found.nova_release)
