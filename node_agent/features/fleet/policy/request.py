"""Turns a flavor's extra specs into what it asks of a host, as Nova does."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from node_agent.features.fleet.model import Alias, FleetHost
from node_agent.model.errors import BadInput
from node_agent.model.text import one_line

_GROUPED = re.compile(r"(resources|trait)([a-zA-Z0-9_-]{0,64}):(.+)")
_ALIAS, _POLICY = "pci_passthrough:alias", "hw:pci_numa_affinity_policy"
_NOT_DEVICES = ("VCPU", "MEMORY_MB", "PCPU", "DISK_GB", "MEM_ENCRYPTION_CONTEXT")
_CHOICES = {
    _POLICY: ("required", "preferred", "legacy", "socket"),
    "group_policy": ("none", "isolate"),
    "hw:cpu_policy": ("shared", "dedicated", "mixed"),
}


@dataclass(frozen=True, slots=True)
class Flavor:
    """A flavor's extra specs and its size, which is 0 where it is not given."""

    properties: Mapping[str, str]
    vcpus: int = 0
    memory_mib: int = 0


@dataclass(frozen=True, slots=True)
class Traits:
    """The traits that one request group requires and forbids."""

    required: set[str] = field(default_factory=set)
    forbidden: set[str] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class Ask:
    """Some devices of one alias, or of one resource class, which one provider must then give."""

    name: str
    count: int
    aliases: tuple[Alias, ...] | None = None
    """The alias's definitions, of which any will do. It is None for a resource class."""
    traits: Traits | None = None
    """Those of its numbered group. An unnumbered class shares the root's group."""


@dataclass(frozen=True, slots=True)
class Request:
    """What a flavor asks of a host."""

    asks: tuple[Ask, ...]
    traits: Traits
    vcpus: int
    memory_mib: int
    isolate: bool
    numa_nodes: int | None
    """The guest's NUMA nodes, or None if it has no NUMA topology."""
    numa_policy: str | None
    unchecked: tuple[str, ...]
    """The properties that can keep it off a host, and that the Hypervisors do not show."""


def parse(flavor: Flavor, fleet: Iterable[FleetHost]) -> Request:
    specs, groups, amounts = flavor.properties, {"": Traits()}, dict[tuple[str, str], int]()
    unchecked = [key for key in specs if key.startswith(("aggregate_", "capabilities:", "accel:"))]
    for key, value in specs.items():
        if key in _CHOICES and value not in _CHOICES[key]:
            raise _bad(key, value, f"Choose from {', '.join(_CHOICES[key])}.")
        if not (found := _GROUPED.fullmatch(key)):
            continue
        kind, group, name = found.groups()
        traits = groups.setdefault(group, Traits())
        if kind == "resources":
            amounts[group, name] = _number(key, value)
        elif value not in ("required", "forbidden"):
            raise _bad(key, value, "A trait is required or forbidden.")
        elif name.startswith(("CUSTOM_", "HW_PCI_")):
            (traits.required if value == "required" else traits.forbidden).add(name)
        else:
            unchecked.append(key)
    unchecked += (
        f"resources{g}:{name}" for (g, name), n in amounts.items() if n and name in _NOT_DEVICES[2:]
    )
    asks = [
        Ask(name, count, traits=groups[group] if group else None)
        for (group, name), count in amounts.items()
        if count and name not in _NOT_DEVICES
    ]
    asks += _aliases(specs[_ALIAS], fleet) if _ALIAS in specs else ()
    is_pinned = specs.get("hw:cpu_policy", "shared") != "shared" or "hw:mem_page_size" in specs
    nodes = _number("hw:numa_nodes", specs["hw:numa_nodes"]) if "hw:numa_nodes" in specs else None
    return Request(
        tuple(asks),
        groups[""],
        vcpus=amounts.get(("", "VCPU"), flavor.vcpus),
        memory_mib=amounts.get(("", "MEMORY_MB"), flavor.memory_mib),
        isolate=specs.get("group_policy") == "isolate",
        numa_nodes=nodes or (1 if is_pinned else None),
        numa_policy=specs.get(_POLICY),
        unchecked=(*unchecked, *(["free pinned CPUs and pages"] if is_pinned else ())),
    )


def _aliases(value: str, fleet: Iterable[FleetHost]) -> list[Ask]:
    """Nova's API defines the aliases, and should agree with most of the compute hosts."""
    configurations, asks = Counter(host.aliases for host in fleet), []
    for part in value.split(","):
        name, colon, count = (each.strip() for each in part.partition(":"))
        if not (name and colon):
            raise _bad(_ALIAS, value, "Write it as NAME:COUNT, with commas between several.")
        definitions = Counter[tuple[Alias, ...]]()
        for aliases, hosts in configurations.items():
            if named := tuple(each for each in aliases if each.name == name):
                definitions[named] += hosts
        most = max(definitions, key=definitions.__getitem__, default=())
        asks.append(Ask(one_line(name), _number(_ALIAS, count), most))
    return [each for each in asks if each.count]


def _number(key: str, value: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
        raise _bad(key, value, "It needs a whole number.")
    return int(value)


def _bad(key: str, value: str, remedy: str) -> BadInput:
    cause = f"The property {one_line(key, 100)} cannot be {one_line(repr(value), 100)}"
    return BadInput("BadFlavor", cause, remedy)
