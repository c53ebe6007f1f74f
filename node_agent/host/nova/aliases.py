"""Parses and validates nova.conf's [pci] alias."""

import re
from collections.abc import Sequence
from typing import Any

from node_agent.host.nova import tags
from node_agent.host.nova.options import Options
from node_agent.model.finding import Code
from node_agent.model.nova import TYPE_PCI, TYPE_PF, TYPE_VF, Alias
from node_agent.model.text import one_line

_ID = "[0-9a-fA-F]{4}"
_VALUES = {
    "name": "(?s).{1,256}",
    "vendor_id": _ID,
    "product_id": _ID,
    "capability_type": "pci",
    "device_type": "|".join((TYPE_PCI, TYPE_PF, TYPE_VF)),
    "numa_policy": "legacy|preferred|required|socket",
    **dict.fromkeys(("resource_class", "traits", "live_migratable"), "(?s).*"),
}
_EXAMPLE = (
    'Write one object to a line, as in alias = {"name": "a100", "vendor_id": "10de", '
    '"product_id": "20f1", "device_type": "type-PF"}.'
)


def read_aliases(options: Options, in_placement: bool) -> tuple[list[Alias], list[Alias]]:
    """Return the sound aliases, and those that repeat a name in a way that Nova refuses."""
    aliases: list[Alias] = []
    repeated: list[Alias] = []
    for source in options.every(("pci", "alias"), ("DEFAULT", "pci_alias")):
        if options.is_too_many(len(aliases) + len(repeated) + 1, source):
            break
        alias = None
        try:
            alias = _parse(source.place, tags.parse_json(source.value))
            _check(alias, aliases, in_placement)
        except ValueError as error:
            options.refuse(Code.ALIAS_INVALID, source, str(error), _EXAMPLE)
            repeated += filter(None, [alias])
        else:
            aliases.append(alias)
    return aliases, repeated


def _parse(place: str, entry: Any) -> Alias:
    if not isinstance(entry, dict):
        raise ValueError("is not a single JSON object")
    for key in entry:
        if key not in _VALUES:
            raise ValueError(f"has the unknown key {one_line(key, 40)!r}")
        if not re.fullmatch(_VALUES[key], tags.text(entry, key) or ""):
            raise ValueError(f"has a wrong {key}")
    if "name" not in entry:
        raise ValueError("has no name")
    return Alias(
        place,
        entry["name"].strip(),
        vendor=entry.get("vendor_id", "").lower() or None,
        product=entry.get("product_id", "").lower() or None,
        device_type=entry.get("device_type"),
        numa_policy=entry.get("numa_policy", "legacy"),
        resource_class=tags.resource_class(entry),
        traits=tags.traits(entry),
        live_migratable=tags.boolean(entry, "live_migratable"),
    )


def _check(alias: Alias, earlier: Sequence[Alias], in_placement: bool) -> None:
    first = next((each for each in earlier if each.name == alias.name), None)
    if first is None:
        return
    if in_placement:
        raise ValueError(f"repeats the name at {first.place}, which pci_in_placement forbids")
    if (first.numa_policy, first.device_type or "unset") != (alias.numa_policy, alias.device_type):
        raise ValueError(
            f"repeats the name at {first.place} without stating the same device_type and "
            "numa_policy"
        )
