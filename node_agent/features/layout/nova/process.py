"""Finds out whether nova-compute has been started since its GPU options changed."""

import contextlib
import os

from node_agent.features.layout.policy.awaiting import NovaProcess
from node_agent.host import processes
from node_agent.host.sysroot import Sysroot
from node_agent.model.nova import NovaConfig

NOVA_COMPUTE = "nova-compute"


def started(root: Sysroot) -> float | None:
    return processes.start_of(root, NOVA_COMPUTE)


def describe(start: float | None, config: NovaConfig | None) -> NovaProcess:
    return NovaProcess(start, _last_edit(config) if config and start else None)


def _last_edit(config: NovaConfig) -> tuple[float, str] | None:
    places = [spec.place for spec in config.specs]
    places += (section.place for section in config.mdev_sections)
    edits = []
    for path in {place.rpartition(":")[0] for place in places}:
        with contextlib.suppress(OSError):
            edits.append((os.stat(path).st_mtime, path))
    return max(edits, default=None)
