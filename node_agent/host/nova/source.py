"""Finds and reads nova-compute's configuration files."""

import codecs
import os
from collections.abc import Iterator, Sequence

from node_agent import files
from node_agent.conf import ini
from node_agent.host.nova import spelling
from node_agent.host.nova.aliases import read_aliases
from node_agent.host.nova.device_specs import read_device_specs
from node_agent.host.nova.mdev_sections import read_mdev_sections
from node_agent.host.nova.options import WONT_START, Options
from node_agent.model.finding import Code, Finding
from node_agent.model.nova import NovaConfig, NovaReading

_POST_COPY = ("libvirt", "live_migration_permit_post_copy")
_CHECK_OPTION = "Check [nova] config_files."


class NovaSource:
    """A reader of nova-compute's files, which parses them again only when they have changed."""

    def __init__(self) -> None:
        self._last: tuple[object, NovaReading] | None = None

    def read(self, paths: Sequence[str]) -> NovaReading:
        try:
            return self.parse(read_files(paths))
        except FileNotFoundError as error:
            message = f"Nova's configuration {error.filename} does not exist."
            return _unread(Code.NOVA_CONFIG_MISSING, message, _CHECK_OPTION)
        except OSError as error:
            message = f"Cannot read {error.filename}: {error.strerror}."
            denied = isinstance(error, PermissionError)
            remedy = "Run as root, or in Nova's group." if denied else _CHECK_OPTION
            return _unread(Code.NOVA_NOT_CHECKED, message, remedy)

    def parse(self, contents: Sequence[tuple[str, bytes]]) -> NovaReading:
        # Only hashes are kept, so that the passwords in the files do not stay in memory.
        digest = [(path, hash(raw)) for path, raw in contents]
        if self._last is None or self._last[0] != digest:
            self._last = digest, _parse(contents) if contents else NovaReading()
        return self._last[1]


def read_files(paths: Sequence[str]) -> list[tuple[str, bytes]]:
    return [(path, files.read_bytes(path)) for path in _expand(paths)]


def _expand(paths: Sequence[str]) -> Iterator[str]:
    for path in paths:
        if os.path.isdir(path):
            yield from ini.files_in(path)
        else:
            yield path


def _parse(contents: Sequence[tuple[str, bytes]]) -> NovaReading:
    findings = [finding for path, raw in contents if (finding := _check_encoding(path, raw))]
    try:
        parsed = [ini.parse(path, files.decode(raw)) for path, raw in contents]
    except ini.IniError as error:
        remedy = "Write [section] and name = value lines; indent only a value's further lines."
        return _unread(Code.NOVA_CONFIG_SYNTAX, f"{error}, so {WONT_START}.", remedy)
    options = Options(parsed)
    reported = options.flag(("pci", "report_in_placement"))
    scheduled = options.flag(name := ("filter_scheduler", "pci_in_placement"))
    written = options.last(name)
    specs = read_device_specs(options, reported)
    aliases, refused = read_aliases(options, scheduled)
    post_copy = options.last(_POST_COPY) if options.flag(_POST_COPY) else None
    config = NovaConfig(
        specs=specs,
        aliases=tuple(aliases),
        refused_aliases=tuple(refused),
        post_copy=post_copy.place if post_copy else None,
        mdev_sections=read_mdev_sections(options),
        report_in_placement=reported,
        pci_in_placement=scheduled if written and written.value else None,
    )
    enabled = [each.type for each in config.mdev_sections]
    findings += spelling.check((each for file in parsed for each in file), enabled)
    return NovaReading(config, (*findings, *options.findings))


def _check_encoding(path: str, raw: bytes) -> Finding | None:
    """Return a finding for an encoding that the agent can read but Nova cannot."""
    if raw.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        problem = f"{path}:1: the file starts with a byte-order mark"
    else:
        try:
            raw.decode()
            return None
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            problem = f"{path}:{line}: the line is not UTF-8"
    remedy = "Save it as UTF-8 without a byte-order mark."
    return Finding(Code.NOVA_CONFIG_ENCODING, None, f"{problem}, so {WONT_START}.", remedy)


def _unread(code: Code, message: str, remedy: str) -> NovaReading:
    return NovaReading(None, (Finding(code, None, message, remedy),))
