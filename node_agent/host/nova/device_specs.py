"""Parses and validates nova.conf's [pci] device_spec."""

import string
from dataclasses import replace
from typing import Any

from node_agent.conf.ini import Assignment
from node_agent.host.nova import patterns, tags
from node_agent.host.nova.options import Options
from node_agent.host.nova.patterns import Pattern
from node_agent.model.finding import Code
from node_agent.model.nova import AddressPattern, DeviceSpec

_NAMES = (
    ("pci", "device_spec"),
    ("pci", "passthrough_whitelist"),
    ("DEFAULT", "pci_passthrough_whitelist"),
)
# Each field has its highest value and its width in hex digits.
_ADDRESS_FIELDS = {"domain": (0xFFFF, 4), "bus": (0xFF, 2), "slot": (0x1F, 2), "function": (7, 1)}
_EXAMPLE = (
    'Correct it, as in device_spec = {"vendor_id": "10de", "product_id": "20f1", '
    '"address": "0000:84:00.0"}.'
)


def read_device_specs(options: Options, reported: bool) -> tuple[DeviceSpec, ...]:
    parsed: list[tuple[Assignment, DeviceSpec, list[Pattern]]] = []
    for source in options.every(*_NAMES):
        try:
            document = tags.parse_json(source.value)
            entries = document if isinstance(document, list) else [document]
            if options.is_too_many(len(parsed) + len(entries), source):
                break
            parsed += [(source, *_parse(source.place, entry, reported)) for entry in entries]
        except ValueError as error:
            options.refuse(Code.DEVICE_SPEC_INVALID, source, str(error), _EXAMPLE)
    masks = patterns.evaluate(each for *_, address in parsed for each in address)
    specs = []
    for source, spec, address in parsed:
        if not all(each in masks for each in address):
            message = (
                f"{source.place}: {source.key} has a regular expression that needs more than "
                f"{patterns.CPU_SECONDS} s, or too much memory. It would stall nova-compute too."
            )
            options.report(Code.DEVICE_SPEC_INVALID, source, message, "Write it more simply.")
            break
        fields = tuple(mask for each in address if (mask := masks[each]) is not None)
        if len(fields) < len(address):
            problem = "has an address with a wrong regular expression"
            options.refuse(Code.DEVICE_SPEC_INVALID, source, problem, _EXAMPLE)
            continue
        single = set("".join(each.text for each in address)) <= set(string.hexdigits)
        specs.append(replace(spec, address=AddressPattern(fields, single) if address else None))
    return tuple(specs)


def _parse(place: str, entry: Any, reported: bool) -> tuple[DeviceSpec, list[Pattern]]:
    """Return a spec without its address, and the patterns of that address."""
    if not isinstance(entry, dict):
        raise ValueError("is neither a JSON object nor a list of them")
    devname = entry.get("devname")
    if devname and entry.get("address"):
        raise ValueError("has both an address and a devname")
    if devname and reported:
        raise ValueError("has a devname, which report_in_placement does not allow")
    one_time_use = tags.boolean(entry, "one_time_use")
    if one_time_use and not reported:
        raise ValueError("has one_time_use, which needs report_in_placement")
    vendor, product = tags.text(entry, "vendor_id"), tags.text(entry, "product_id")
    address = [] if devname else _address(entry.get("address") or "")
    spec = DeviceSpec(
        place,
        address=None,
        vendor=None if vendor is None else _hex("vendor_id", vendor.strip(), 0xFFFF, 4),
        product=None if product is None else _hex("product_id", product, 0xFFFF, 4),
        resource_class=tags.resource_class(entry),
        traits=tags.traits(entry),
        managed=tags.boolean(entry, "managed") is not False,
        live_migratable=tags.boolean(entry, "live_migratable"),
        one_time_use=one_time_use,
        for_network=bool(entry.get("physical_network")),
    )
    if reported and not spec.has_valid_names:
        raise ValueError("has a resource_class or a trait whose name Placement refuses")
    return spec, address


def _hex(name: str, value: str, highest: int, width: int) -> str | None:
    """Return a value as zero-padded hex, or None for the wildcard."""
    if value == "*":
        return None
    try:
        number = int(value, 16)
    except ValueError:
        raise ValueError(f"has a {name} that is neither hex nor *") from None
    if number > highest:
        raise ValueError(f"has a {name} above {highest:x}")
    return f"{number:0{width}x}"


def _address(address: Any) -> list[Pattern]:
    if isinstance(address, str):
        texts = _glob(address)
    elif isinstance(address, dict):
        given = (tags.text(address, name) for name in _ADDRESS_FIELDS)
        texts = [".*" if text is None else text for text in given]
    else:
        raise ValueError("has an address that is neither a string nor an object")
    return [
        Pattern(text, *size) for text, size in zip(texts, _ADDRESS_FIELDS.values(), strict=True)
    ]


def _glob(address: str) -> list[str]:
    """Return a pattern for each field.

    Fields fill from the right, and an empty one is a wildcard.
    """
    rest, _, function = address.partition(".")
    fields = [field.strip() or "*" for field in rest.split(":")]
    if len(fields) > 3:
        raise ValueError("has an address with too many colons")
    values = [*["*"] * (3 - len(fields)), *fields, function.strip() if function else "*"]
    return [
        _hex(name, value, *limits) or ".*"
        for value, (name, limits) in zip(values, _ADDRESS_FIELDS.items(), strict=True)
    ]
