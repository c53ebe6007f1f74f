"""Parses and validates nova.conf's [devices] enabled_mdev_types, and each type's section."""

import contextlib
import re

from node_agent.conf.ini import Assignment
from node_agent.host.nova.options import Options
from node_agent.model.finding import Code
from node_agent.model.nova import MdevSection
from node_agent.model.snapshot import VGPU

_TYPE = re.compile(r"[\w.+-]{1,128}")
_ADDRESS = re.compile(r"[0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}.[0-7]")
_VIRTUAL_PARENT = re.compile(r"(?!pci_)[a-z]\w*_\w+")
_CLASS = re.compile(r"VGPU|CUSTOM_[A-Z0-9_]{1,248}")
_INVALID = Code.MDEV_CONFIG_INVALID


def read_mdev_sections(options: Options) -> tuple[MdevSection, ...]:
    enabled = options.last(("devices", "enabled_mdev_types"), ("devices", "enabled_vgpu_types"))
    if enabled is None:
        return ()
    sections: list[MdevSection] = []
    taken: set[str] = set()
    for kind in _split_list(enabled):
        if not _TYPE.fullmatch(kind):
            remedy = "List ids such as nvidia-746, with commas between them and no quotes."
            message = f"{enabled.place}: an entry of {enabled.key} is not a valid mdev type."
            options.report(Code.MDEV_TYPE_UNSUPPORTED, enabled, message, remedy)
            continue
        section = _read_section(options, kind, enabled, taken)
        default = next((each.type for each in sections if not each.addresses), None)
        if section.addresses or default is None:
            sections.append(section)
        elif default != kind:
            why = f"{kind}: it has no device_addresses, and {default} is already the default type"
            options.ignored(enabled, why, f"Add [mdev_{kind}] device_addresses.")
    return tuple(sections)


def _read_section(options: Options, kind: str, enabled: Assignment, taken: set[str]) -> MdevSection:
    group, old_group = f"mdev_{kind}", f"vgpu_{kind}"
    listed = options.last((group, "device_addresses"), (old_group, "device_addresses"))
    addresses = _read_addresses(options, listed, taken) if listed else ()
    for key in ("mdev_class", "max_instances"):
        if (old := options.last((old_group, key))) and not options.last((group, key)):
            options.ignored(old, f"{key} in [{old_group}]", f"Rename the section to [{group}].")
    resource_class = VGPU
    if named := options.last((group, "mdev_class")):
        if not _CLASS.fullmatch(named.value):
            remedy = "Write VGPU, or CUSTOM_ and then capitals, digits and underscores."
            options.refuse(_INVALID, named, "is not a valid resource class", remedy)
        elif addresses:
            resource_class = named.value
        elif named.value != VGPU:
            why = "mdev_class for a type without device_addresses, and reports VGPU"
            options.ignored(named, why, f"Add [{group}] device_addresses.")
    limit = _read_limit(options, options.last((group, "max_instances")))
    return MdevSection((listed or enabled).place, kind, addresses, resource_class, limit)


def _read_addresses(options: Options, source: Assignment, taken: set[str]) -> tuple[str, ...]:
    addresses = []
    for index, address in enumerate(_split_list(source), 1):
        if not (_ADDRESS.fullmatch(address) or _VIRTUAL_PARENT.fullmatch(address)):
            remedy = "List whole addresses such as 0000:84:00.4, with commas between them."
            options.refuse(_INVALID, source, f"has no PCI address as its entry {index}", remedy)
            address = ""  # It still keeps this type from being the default.
        elif address in taken:
            remedy = "List each address once, under one type."
            options.refuse(_INVALID, source, f"lists {address} a second time", remedy)
        taken.add(address)
        addresses.append(address)
    return tuple(addresses)


def _split_list(source: Assignment) -> list[str]:
    text = source.value.strip().rstrip(",")
    return [item.strip() for item in text.split(",")] if text else []


def _read_limit(options: Options, source: Assignment | None) -> int | None:
    if source is None or not source.value.strip():
        return None
    with contextlib.suppress(ValueError):
        if (limit := int(source.value)) >= 1:
            return limit
    options.refuse(_INVALID, source, "is not a number above 0", "Correct it, or remove it.")
    return None
