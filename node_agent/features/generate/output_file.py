"""Saves what `generate` prints, so that a failure leaves an earlier file as it was."""

import contextlib
import io
import os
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
    try:
        if path.exists() and not path.is_file():
            raise BadInput("OutputFailed", f"{name} is not a regular file", _REMEDY)
        files.replace_keeping_owner(path, printed.getvalue().encode(), is_program)
    except OSError as error:
        raise BadInput("OutputFailed", f"Cannot write {name}: {error.strerror}", _REMEDY) from None
