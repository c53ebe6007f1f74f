"""Finds GPU options that Nova does not read, since their key or their section is wrong."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence

from node_agent.conf.ini import Assignment
from node_agent.model.finding import Code, Finding

_MDEV = "mdev_TYPE"
_KEYS = {
    "pci": ("device_spec", "alias", "report_in_placement"),
    "devices": ("enabled_mdev_types",),
    _MDEV: ("device_addresses", "mdev_class", "max_instances"),
    "filter_scheduler": ("pci_in_placement",),
}
_OLD_KEYS = {"passthrough_whitelist": "pci", "enabled_vgpu_types": "devices"}
_HOMES = {key: section for section, keys in _KEYS.items() for key in keys} | _OLD_KEYS
_OLD_IN_DEFAULT = {"pci_passthrough_whitelist": "device_spec", "pci_alias": "alias"}
_ALIKE = 0.7
_MOST = 20


def check(assignments: Iterable[Assignment], enabled_types: Sequence[str]) -> list[Finding]:
    found: dict[tuple[str, str, str], Finding] = {}
    for each in assignments:
        if len(found) < _MOST:
            for finding in _check(each, enabled_types):
                found.setdefault((each.path, each.section, each.key), finding)
    return list(found.values())


def is_gpu_option(key: str) -> bool:
    return key in _HOMES or key in _OLD_IN_DEFAULT or key == "live_migration_permit_post_copy"


def _check(each: Assignment, enabled_types: Sequence[str]) -> Iterator[Finding]:
    is_mdev = each.section.startswith(("mdev_", "vgpu_"))
    section = _MDEV if is_mdev else each.section
    # Anything else in place of a key may be the second line of a password.
    name = each.key if re.fullmatch(r"[A-Za-z_-]{1,40}", each.key) else "this key"
    start = f"{each.place}: Nova reads nothing from {name} in [{shown(each.section)}]"
    if (home := _HOMES.get(each.key)) and home != section:
        remedy = f"Move it to [{home}]."
        yield Finding(Code.NOVA_OPTION_MISSPELT, None, f"{start}: it belongs in [{home}].", remedy)
    elif home == _MDEV and each.section[5:] not in map(str.lower, enabled_types):
        # One file may well have sections for types that only other hosts enable.
        for kind in difflib.get_close_matches(each.section[5:], enabled_types, 1, 0.9):
            if re.sub(r"\W|_", "", kind.lower()) == re.sub(r"\W|_", "", each.section[5:]):
                message = f"{start}, since the type is enabled as {kind}."
                yield Finding(Code.NOVA_OPTION_MISSPELT, None, message, f"Write [mdev_{kind}].")
    elif not home and section in _KEYS:
        keys = _KEYS[section]
        nearest = _OLD_IN_DEFAULT.get(each.key) or max(keys, key=lambda k: _likeness(each.key, k))
        likeness = 1 if each.key in _OLD_IN_DEFAULT else _likeness(each.key, nearest)
        message = f"{start}. The nearest real option is {nearest}."
        if likeness >= (0.85 if section == "filter_scheduler" else _ALIKE):
            yield Finding(Code.NOVA_OPTION_MISSPELT, None, message, f"Write {nearest}.")
        elif section != "filter_scheduler":  # That has many more options, none about GPUs.
            remedy = "Correct or remove it, unless it belongs to a newer release."
            yield Finding(Code.NOVA_OPTION_IGNORED, None, message, remedy)


def _likeness(written: str, real: str) -> float:
    """Compare two keys, also with their words in any order."""
    words = ["_".join(sorted(re.split("[_-]", key[:80].lower()))) for key in (written, real)]
    pairs = ((written[:80].lower(), real), (words[0], words[1]))
    return max(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)


def shown(section: str) -> str:
    return section if re.fullmatch(r"[\w. +-]{1,60}", section) else "this section"
