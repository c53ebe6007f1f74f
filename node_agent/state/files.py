"""A versioned JSON file in the state directory, which is replaced whole or not at all."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from node_agent.model.errors import BadInput

T = TypeVar("T")

MAX_BYTES = 8 << 20


class CorruptError(Exception):
    pass


class StateFile(Generic[T]):
    def __init__(self, path: Path, version: int, decode: Callable[[Any], T]) -> None:
        """`decode` raises KeyError, TypeError or ValueError for anything but a whole document."""
        self.path = path
        self._version = version
        self._decode = decode

    def load(self) -> T | None:
        try:
            if self.path.stat().st_size > MAX_BYTES:
                raise ValueError("it is far larger than any that the agent writes")
            document = json.loads(self.path.read_bytes())
            if document["version"] > self._version:
                raise BadInput(
                    "StateTooNew",
                    f"{self.path} has format {document['version']}, and this agent reads up to "
                    f"{self._version}",
                    "Run the newer agent that wrote it.",
                )
            return self._decode(document)
        except FileNotFoundError:
            return None
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise CorruptError(repr(error)) from None

    def write(self, document: Any) -> None:
        """Under a lock: two writers would share the draft."""
        draft = self.path.with_suffix(".new")
        with draft.open("w") as file:
            file.write(json.dumps(document, indent=1, sort_keys=True) + "\n")
            file.flush()
            os.fsync(file.fileno())
        give_to_owner_of_folder(draft)
        draft.replace(self.path)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def set_aside(self) -> None:
        self.path.rename(f"{self.path}.corrupt-{time.time_ns()}")

    def warnings(self, consequence: str) -> tuple[str, ...]:
        return tuple(
            f"A corrupt state file was set aside as {path}. {consequence}. Delete it to clear "
            "this warning."
            for path in sorted(self.path.parent.glob(f"{self.path.name}.corrupt-*"))
        )


@contextlib.contextmanager
def reporting(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(
            "StateUnusable",
            f"Cannot keep the state in {folder}: {error.strerror}",
            "Check that [DEFAULT] state_path is a folder that the agent can write to, on a "
            "disk with room.",
        ) from None


def give_to_owner_of_folder(path: Path) -> None:
    """A command that root runs must not lock out a service that runs as another user."""
    owner = path.parent.stat()
    if os.geteuid() == 0 and path.stat().st_uid != owner.st_uid:
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
