"""Saves what `generate` prints, so that a failure leaves an earlier file as it was."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from node_agent import files
from node_agent.model.errors import BadInput

_REMEDY = "Name a regular file in a folder that you can write to, on a disk with room."


@contextlib.contextmanager
def saving(name: str, is_program: bool) -> Iterator[None]:
    """Put the block's standard output into a file. An earlier one keeps its mode and owner."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        yield
    path = Path(os.path.realpath(name))
    # Nova must not take the draft for one of its own files.
    draft = path.with_name(f".node-agent-{os.getpid()}.tmp")
    try:
        earlier = path.stat() if path.exists() else None
        if earlier and not stat.S_ISREG(earlier.st_mode):
            raise BadInput("OutputFailed", f"{name} is not a regular file", _REMEDY)
        with files.replacing(path, draft) as file:
            file.write(printed.getvalue().encode())
            if earlier:
                os.fchown(file.fileno(), earlier.st_uid, earlier.st_gid)
            mode = stat.S_IMODE(earlier.st_mode) if earlier else 0o644
            os.fchmod(file.fileno(), mode | 0o111 if is_program else mode)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise BadInput("OutputFailed", f"Cannot write {name}: {error.strerror}", _REMEDY) from None
