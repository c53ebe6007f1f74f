"""Reads nova-compute's usual files and folders, whose order depends on how it was started.

oslo.config reads the folders before any --config-file, which is how Debian starts it. Without
that flag it reads the files first.
"""

import os
from collections.abc import Sequence
from dataclasses import replace

from node_agent.host import processes
from node_agent.host.nova.source import NovaSource
from node_agent.host.sysroot import Sysroot
from node_agent.model.finding import Code, Finding
from node_agent.model.nova import NovaConfig, NovaReading

_DOUBT = Finding(
    Code.NOVA_ORDER_UNKNOWN,
    None,
    "Nova's files and folders disagree about the GPUs, and which wins depends on how nova-compute "
    "is started. The agent cannot see that, and takes the files to win, as with --config-file.",
    "Set each option in one place, or list them in nova-compute's order in [nova] config_files.",
)


class UsualFiles:
    """A reader that looks for the nova-compute process only if the order makes a difference."""

    def __init__(self, root: Sysroot, files: Sequence[str], folders: Sequence[str]) -> None:
        self._root = root
        self._files, self._folders = files, folders
        self._sources = NovaSource(), NovaSource()
        self._files_win: bool | None = None

    def paths(self) -> list[str]:
        """Return those that exist, in the order in which the last `read` took them."""
        first, last = (
            (self._files, self._folders)
            if self._files_win is False
            else (self._folders, self._files)
        )
        return list(filter(_may_exist, (*first, *last)))

    def read(self) -> NovaReading:
        files, folders = ([*filter(_may_exist, each)] for each in (self._files, self._folders))
        with_flag = self._sources[0].read([*folders, *files])
        if not (files and folders):
            return with_flag
        without = self._sources[1].read([*files, *folders])
        if _unordered(with_flag.config) == _unordered(without.config):
            return with_flag
        # While nova-compute restarts, the way in which it was last seen to start still counts.
        if arguments := processes.arguments_of(self._root, "nova-compute"):
            flags = [each for each in arguments if each.startswith(("--config-f", "--config-d"))]
            self._files_win = bool(flags) and flags[-1].startswith("--config-f")
        if self._files_win is None:
            return replace(with_flag, findings=(*with_flag.findings, _DOUBT))
        return with_flag if self._files_win else without


def _unordered(config: NovaConfig | None) -> object:
    """Return what the order decides. Entries add up, and it matters only where specs overlap."""
    if config is None:
        return None
    sections = [replace(each, place="") for each in config.mdev_sections]
    tags = {(s.resource_class, s.traits, s.managed, s.live_migratable) for s in config.specs}
    specs = [each.place for each in config.specs] if len(tags) > 1 and _overlap(config) else []
    return sections, specs, config.report_in_placement, config.pci_in_placement


def _overlap(config: NovaConfig) -> bool:
    """Whether a spec in one file could match a device that a spec in another file matches."""
    specs = [(s.place.rpartition(":")[0], s, s.address.fields) for s in config.specs if s.address]
    return any(
        all(a & b for a, b in zip(fields, others, strict=True))
        and (one.vendor == other.vendor or not (one.vendor and other.vendor))
        and (one.product == other.product or not (one.product and other.product))
        for file, one, fields in specs
        for other_file, other, others in specs
        if file < other_file
    )


def _may_exist(path: str) -> bool:
    """Behind a folder that may not be read, Nova's file is unknown, and not absent."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
