"""A container image of busybox alone, made without a container engine."""

import hashlib
import io
import json
import platform
import tarfile
from collections.abc import Mapping
from pathlib import Path

from lab import paths

NAME = "localhost/busybox:lab"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def write(path: Path) -> None:
    """It sleeps by default, so it also serves as the pods' sandbox."""
    busybox = next(paths.CONTAINERD.glob("**/bin/busybox"), None)
    if busybox is None:
        raise RuntimeError("busybox is missing. `./run test --system` installs it.")
    layer = _archive({"busybox": busybox.read_bytes()})
    settings = {
        "architecture": _ARCHITECTURES[platform.machine()],
        "os": "linux",
        "config": {"Cmd": ["/busybox", "sleep", "3600"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [NAME], "Layers": ["layer.tar"]}]
    documents = {"config.json": settings, "manifest.json": manifest}
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    path.write_bytes(_archive(files | {"layer.tar": layer}))


def _archive(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
