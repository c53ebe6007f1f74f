"""Reads a layout file: the agent's own, mig-parted's or vgpu-device-manager's.

It works on YAML's nodes, which have line numbers and leave an unquoted PCI address as text.
"""

import re
from collections.abc import Callable, Collection
from typing import TypeVar

import yaml

from node_agent import files
from node_agent.features.layout import embedded
from node_agent.features.layout.model import MIG_NAME, Dialect, Entry, Layout, Shape
from node_agent.features.layout.yaml_nodes import Fields, Reader
from node_agent.model.errors import BadInput
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.text import one_line, slug

T = TypeVar("T")

MAX_BYTES = 256 << 10

_SHAPES = ("passthrough", "vfs", "mig", "vgpu")
_KEYS = {
    Dialect.OWN: ("model", "id", "address", *_SHAPES),
    Dialect.MIG_PARTED: ("device-filter", "devices", "mig-enabled", "mig-devices"),
    Dialect.VGPU_MANAGER: ("device-filter", "devices", "vgpu-devices"),
}
_FILTER = re.compile(r"0x([0-9a-f]{4})([0-9a-f]{4})(?::0x([0-9a-f]{4})([0-9a-f]{4}))?")
_MOST_VGPUS = 256


def read(path: str) -> bytes:
    try:
        raw = files.unzipped(files.read_bytes(path), MAX_BYTES)
    except (OSError, ValueError) as error:
        cause = f"Cannot read the layout file {path}: {getattr(error, 'strerror', error)}"
        raise BadInput("LayoutInvalid", cause, "Check [layout] file.") from None
    if len(raw) > MAX_BYTES:
        cause = f"The layout file {path} is larger than {MAX_BYTES >> 10} KiB"
        raise BadInput("LayoutInvalid", cause, "Leave out the layouts that no host has.")
    return raw


def parse(path: str, raw: bytes) -> dict[str, Layout]:
    """Return the file's layouts by name. A mistake anywhere in it is refused, with its line."""
    layouts: dict[str, Layout] = {}
    for reader, top in embedded.layout_files(path, files.decode(raw)):
        for name, layout in _Parser(reader).layouts(top).items():
            if layouts.setdefault(name, layout) != layout:
                raise reader.error(top, f"the file has another layout by the name {name}")
    return layouts


class _Parser:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._entries: dict[yaml.Node, tuple[Entry, ...]] = {}

    def layouts(self, top: yaml.Node) -> dict[str, Layout]:
        reader = self._reader
        sections = [dialect.value for dialect in Dialect]
        fields = reader.fields(top, ("version", *sections))
        dialects = [dialect for dialect in Dialect if dialect.value in fields]
        if len(dialects) != 1:
            raise reader.error(top, f"it must have exactly one of {', '.join(sections)}")
        (dialect,) = dialects
        version = "1" if dialect is Dialect.OWN else "v1"
        if "version" not in fields or reader.text(fields["version"]) != version:
            raise reader.error(fields.get("version", top), f"version must be {version}")
        named = reader.fields(fields[dialect.value])
        if not named:
            raise reader.error(fields[dialect.value], "it has no layout")
        return {
            name: Layout(one_line(name, 80), self._list(node, dialect))
            for name, node in named.items()
        }

    def _list(self, node: yaml.Node, dialect: Dialect) -> tuple[Entry, ...]:
        if node not in self._entries:  # An alias is parsed once, however often it is used.
            items = self._reader.items(node, may_be_empty=dialect is Dialect.OWN)
            self._entries[node] = tuple(self._entry(item, dialect) for item in items)
        return self._entries[node]

    def _entry(self, node: yaml.Node, dialect: Dialect) -> Entry:
        if node not in self._entries:
            fields = self._reader.fields(node, _KEYS[dialect])
            parse = self._own if dialect is Dialect.OWN else self._nvidias
            self._entries[node] = (parse(node, fields, dialect),)
        return self._entries[node][0]

    def _own(self, node: yaml.Node, fields: Fields, dialect: Dialect) -> Entry:
        reader = self._reader
        whole = "passthrough" in fields and reader.flag(fields["passthrough"])
        others = [key for key in _SHAPES[1:] if key in fields]
        if whole == bool(others):
            needs = "passthrough cannot go with" if whole else "it needs passthrough: true, or"
            raise reader.error(node, f"{needs} vfs, mig or vgpu")
        mig = fields.get("mig")
        instances = None
        if isinstance(mig, yaml.CollectionNode):
            instances = self._mig_counts(mig)
        elif mig and reader.flag(mig):
            instances = {}
        vgpu = fields.get("vgpu")
        vgpus: dict[str, int | None] | None = None
        if isinstance(vgpu, yaml.ScalarNode):
            vgpus = {one_line(reader.text(vgpu), 80): None}
        elif vgpu:
            vgpus = {**self._vgpu_counts(vgpu)}
        shape = Shape(
            whole,
            vfs=reader.number(fields["vfs"], 0, 255) if "vfs" in fields else None,
            mig=instances,
            mig_off=mig is not None and instances is None,
            vgpus=vgpus,
        )
        return Entry(
            shape,
            models=self._values(fields.get("model"), slug),
            ids=self._values(fields.get("id"), lambda text: (PciId.parse(text), None)),
            addresses=self._values(fields.get("address"), PciAddress.parse_typed),
        )

    def _nvidias(self, node: yaml.Node, fields: Fields, dialect: Dialect) -> Entry:
        reader = self._reader
        needed = "mig-enabled" if dialect is Dialect.MIG_PARTED else "vgpu-devices"
        if lacking := [key for key in ("devices", needed) if key not in fields]:
            raise reader.error(node, f"it needs {lacking[0]}")
        devices = fields["devices"]
        indexes: tuple[int, ...] = ()
        if not isinstance(devices, yaml.ScalarNode):
            indexes = tuple(reader.number(item, 0, 255) for item in reader.items(devices))
        elif reader.text(devices) != "all":
            raise reader.error(devices, "devices must be all, or a list of indexes")
        if dialect is Dialect.VGPU_MANAGER:
            shape = Shape(vgpus=self._vgpu_counts(fields[needed]))
        else:
            counts = self._mig_counts(fields["mig-devices"]) if "mig-devices" in fields else None
            is_on = reader.flag(fields[needed])
            if (is_on and counts is None) or (not is_on and counts):
                raise reader.error(node, "mig-devices goes with mig-enabled: true, even as {}")
            shape = Shape(mig=counts) if is_on else Shape(mig_off=True)
        filters = self._values(fields.get("device-filter"), _device_filter)
        return Entry(shape, dialect, ids=filters, indexes=indexes)

    def _mig_counts(self, node: yaml.Node) -> dict[str, int]:
        counts = {}
        for name, value in self._reader.fields(node).items():
            found = MIG_NAME.fullmatch(name)
            if not found or int(found[1] or 1) > int(found[3]):
                raise self._reader.error(value, f"{name} is no MIG profile such as 1g.10gb")
            counts[name] = self._reader.number(value, 0, 8)
        if counts and not any(counts.values()):
            raise self._reader.error(node, "every count is 0; for no instance, write {}")
        return {name: count for name, count in counts.items() if count}

    def _vgpu_counts(self, node: yaml.Node) -> dict[str, int]:
        if not (fields := self._reader.fields(node)):
            raise self._reader.error(node, "it names no vGPU type")
        return {
            one_line(name, 80): self._reader.number(value, 1, _MOST_VGPUS)
            for name, value in fields.items()
        }

    def _values(self, node: yaml.Node | None, parse: Callable[[str], T]) -> tuple[T, ...]:
        """Parse a value that may be one text or a list of them."""
        if node is None:
            return ()
        is_list = isinstance(node, yaml.SequenceNode)
        items: Collection[yaml.Node] = self._reader.items(node) if is_list else [node]
        found = []
        for item in items:
            try:
                found.append(parse(self._reader.text(item)))
            except ValueError as error:
                raise self._reader.error(item, str(error)) from None
        return tuple(found)


def _device_filter(text: str) -> tuple[PciId, PciId | None]:
    if not (found := _FILTER.fullmatch(text.lower())):
        raise ValueError(f"{text!r} is no filter such as 0x233010DE")
    return PciId(found[2], found[1]), PciId(found[4], found[3]) if found[3] else None
