"""Versioned JSON files in the state directory, which are replaced atomically."""

import contextlib
import copy
import errno
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Generic, NamedTuple, Self, TypeVar

import msgspec

from node_agent import files
from node_agent.documents import Document, convert, to_json
from node_agent.model.errors import BadInput

T = TypeVar("T")

MAX_BYTES = 2 << 20
DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)
"""The errors of a disk that is full or failing, as opposed to a wrong path or user."""


class CorruptError(Exception):
    """A stored file is not a valid document of its format."""


class _TooNewError(Exception):
    """A stored file has a later format, whose version is the argument."""


class _Versioned(Document):
    version: int


class _Parsed(NamedTuple, Generic[T]):
    content: bytes
    version: int
    """The version that is stored. The document has the latest."""
    document: Document
    value: T


class StateFile(Generic[T]):
    """One stored file, which holds a model value in one of several format versions."""

    def __init__(
        self,
        path: Path,
        kind: type[T],
        formats: Mapping[int, type[Document]],
        padding: int = 0,
        migrate: Callable[[Document], T] | None = None,
        duplicate: Callable[[T], T] | None = None,
    ) -> None:
        """`formats` maps each version to its stored form. The highest version is written.

        `padding` is the number of spaces after the document, into which `overwrite` can grow.
        `migrate` builds the value from an older form, where that takes more than defaults.
        `duplicate` copies a value for another reader, where that is quicker than building it anew.
        """
        self._padding = padding
        self.path = path
        self._kind = kind
        self._formats = formats
        self._version = max(formats)
        self._duplicate = duplicate
        self._migrate = migrate
        self._known: deque[_Parsed[T]] = deque(maxlen=1)
        """What was last read or written. It is a container, so that a twin shares it."""
        self._older: tuple[int, bytes] | None = None
        """The version and the content of the file as last read, if that version is an older one."""

    def twin(self, path: Path) -> Self:
        """Return another file of this kind. While both hold the same, it is parsed only once."""
        other = copy.copy(self)
        other.path = path
        return other

    def load(self) -> T | None:
        """Return the stored value, or None if the file does not exist."""
        try:
            return self.decode(files.read_bytes(self.path, MAX_BYTES))
        except FileNotFoundError:
            return None
        except files.TooLargeError as error:
            raise CorruptError(repr(error)) from None

    def decode(self, stored: bytes) -> T:
        """Return a value that is the caller's own."""
        content = stored.rstrip(b" ")  # Without the padding.
        parsed = next((known for known in tuple(self._known) if known.content == content), None)
        try:
            parsed = parsed or _parse(self._kind, self._formats, self._migrate, content)
        except (KeyError, ValueError, RecursionError) as error:
            raise CorruptError(repr(error)) from None
        except _TooNewError as error:
            raise BadInput(
                "StateTooNew",
                f"{self.path} has format {error}, and this agent reads up to {self._version}",
                "Run the newer agent that wrote it.",
            ) from None
        self._known.append(parsed)
        self._older = (parsed.version, stored) if parsed.version < self._version else None
        if self._duplicate:
            return self._duplicate(parsed.value)
        return convert(parsed.document, self._kind)

    def write(self, value: T) -> None:
        self.write_encoded(self.encode(value))

    def write_encoded(self, content: bytes) -> None:
        """Replace the file. The caller must hold a lock, since all writers use one draft file.

        A file of an older version is kept beside the new one, for the release that wrote it.
        """
        draft = self.path.with_suffix(".new")
        if self._older:
            version, older_content = self._older
            with files.replacing(older_copy(self.path, version), draft) as file:
                file.write(older_content)
                give_to_owner_of_folder(draft)
            self._older = None
        with files.replacing(self.path, draft) as file:
            file.write(content.ljust(min(len(content) + self._padding, MAX_BYTES)))
            file.flush()
            give_to_owner_of_folder(draft)

    def overwrite(self, content: bytes) -> None:
        """Write into the blocks that the file already has, which a full disk allows.

        This is not atomic, so the caller must have a second copy.
        """
        size = self.path.stat().st_size if self.path.exists() else 0
        if len(content) > size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with self.path.open("r+b") as file:
            file.write(content.ljust(size))
            file.flush()
            os.fsync(file.fileno())

    def encode(self, value: T) -> bytes:
        document = convert(value, self._formats[self._version])
        stored = to_json(document, order="sorted")
        stored["version"] = self._version
        content = msgspec.json.format(msgspec.json.encode(stored), indent=1) + b"\n"
        if len(content) > MAX_BYTES:  # The next load would set it aside, and lose the fences.
            raise OSError(errno.EFBIG, f"it would be larger than {MAX_BYTES >> 20} MiB")
        if self._duplicate:
            # Parsing it again would take long, and would make every card's record a new object.
            self._known.append(_Parsed(content, self._version, document, self._duplicate(value)))
        return content

    def set_aside(self, suffix: str = "") -> None:
        self.path.rename(f"{self.path}.corrupt-{time.time_ns()}{suffix}")

    def corrupt_copies(self) -> list[Path]:
        return sorted(self.path.parent.glob(f"{self.path.name}.corrupt-*"))

    def warnings(self, consequence: str) -> tuple[str, ...]:
        return tuple(
            f"A corrupt state file was set aside as {path}. {consequence}. Delete it to clear "
            "this warning."
            for path in self.corrupt_copies()
        )


def _parse(
    kind: type[T],
    formats: Mapping[int, type[Document]],
    migrate: Callable[[Document], T] | None,
    content: bytes,
) -> _Parsed[T]:
    stored = msgspec.json.decode(content)
    version, latest = convert(stored, _Versioned).version, max(formats)
    if version > latest:
        raise _TooNewError(version)
    document = convert(stored, formats[version])
    if version < latest and migrate:
        document = convert(migrate(document), formats[latest])
    return _Parsed(content, version, document, convert(document, kind))


def older_copy(path: Path, version: int) -> Path:
    """Return where a migration keeps the file of this version."""
    return path.with_name(f"{path.name}.v{version}")


@contextlib.contextmanager
def reporting(folder: Path) -> Iterator[None]:
    """Turn a failure to use the state directory into an error with a remedy."""
    try:
        yield
    except OSError as error:
        raise BadInput(
            "StateUnusable",
            f"Cannot use the state in {folder}: {error.strerror}",
            "Check that [DEFAULT] state_path is a folder that this user can read and write, on a "
            "disk with room.",
        ) from None


def give_to_owner_of_folder(path: Path) -> None:
    """Give a file to its folder's owner, so that a command run as root locks no service out."""
    owner = path.parent.stat()
    if os.geteuid() == 0 and path.stat().st_uid != owner.st_uid:
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
