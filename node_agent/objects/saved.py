"""Reads saved objects. An object that `status` has printed gets a Lease for its time."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

from node_agent.model.errors import BadInput
from node_agent.model.hypervisor import AS_OF_ANNOTATION
from node_agent.model.plain_json import Json
from node_agent.model.text import one_line, timestamp
from node_agent.objects import list_file
from node_agent.policy.published import MALFORMED

_COLLECT = "Save each host's `node-agent status` there, as NAME.json."

Note = Callable[[str], None]


def of_file(path: str, max_age: float) -> Iterator[Json]:
    for document in list_file.read(path):
        if (printed_at := _printed_at(document)) is not None:
            yield _lease(document["metadata"]["name"], printed_at, max_age)
        yield document


def of_folder(path: str, max_age: float, note: Note) -> Iterator[Json]:
    """Yield each host once, in the order of the files' names. A broken file costs only its host."""
    files = _files_in(path)
    stems = {file.stem for file in files}
    seen: set[str] = set()
    broken = []
    for file in files:
        try:
            documents = list(list_file.read(str(file), list_file.MAX_OBJECT_BYTES))
        except BadInput as error:
            note(one_line(f"{error.cause}, so nothing is known of {file.stem}.", 1000))
            broken.append(file.stem)
            continue
        for document in documents:
            name = document["metadata"]["name"]
            if document.get("kind", "Hypervisor") != "Hypervisor":
                continue
            if name in seen or (name != file.stem and name in stems):
                note(one_line(f"{file} is left out, since another file describes {name}.", 1000))
                continue
            seen.add(name)
            yield _lease(name, _vouched_at(document, file), max_age)
            yield document
    for name in broken:
        if name not in seen:
            # No reader accepts this status, so each treats the host as it does a malformed one.
            yield {
                "kind": "Hypervisor",
                "metadata": {"name": name},
                "status": {"gpu": "unreadable"},
            }


def _files_in(path: str) -> list[Path]:
    try:
        names = [name for name in os.listdir(path) if not name.startswith(".")]
    except OSError as error:
        raise BadInput("BadFleetFile", f"Cannot read {path}: {error.strerror}", _COLLECT) from None
    files = [Path(path, name) for name in names if name.lower().endswith(".json")]
    if not files:
        raise BadInput("BadFleetFile", f"The folder {path} has no .json file", _COLLECT)
    if len(files) > list_file.MOST_HOSTS:
        cause = f"The folder {path} has more than {list_file.MOST_HOSTS:,} files"
        raise BadInput("BadFleetFile", cause, "Keep only the hosts that matter there.")
    return sorted(files, key=lambda file: file.stem)


def _vouched_at(document: Json, file: Path) -> float:
    """Return the earlier of two times, since a copy renews a file's and a clock may be ahead."""
    saved_at = 0.0
    with contextlib.suppress(OSError):
        saved_at = file.stat().st_mtime
    printed_at = _printed_at(document)
    return saved_at if printed_at is None else min(saved_at, printed_at)


def _printed_at(document: Json) -> float | None:
    """Return None if the object has no time. A time that cannot be read counts as long ago."""
    annotations = document["metadata"].get("annotations")
    if not (isinstance(annotations, dict) and AS_OF_ANNOTATION in annotations):
        return None
    try:
        return max(0.0, datetime.fromisoformat(annotations[AS_OF_ANNOTATION]).timestamp())
    except MALFORMED:
        return 0.0


def _lease(name: str, renewed_at: float, max_age: float) -> Json:
    spec = {
        "renewTime": timestamp(max(1.0, renewed_at)),
        "leaseDurationSeconds": math.ceil(max_age),
    }
    return {"kind": "Lease", "metadata": {"name": name}, "spec": spec}
