"""Turns a flavor's extra specs into what it asks of a host, as Nova does."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from node_agent.features.fleet.model import DISK, MEMORY, PCPU, SIZE_CLASSES, VCPU, Alias, FleetHost
from node_agent.model.errors import BadInput
from node_agent.model.text import one_line

_GROUPED = re.compile(r"(resources|trait)([a-zA-Z0-9_-]{0,64}):(.+)")
_ALIAS, _POLICY = "pci_passthrough:alias", "hw:pci_numa_affinity_policy"
_ENCRYPTION = "MEM_ENCRYPTION_CONTEXT"
_NOT_DEVICES = (*SIZE_CLASSES, _ENCRYPTION)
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
    disk_gb: int = 0
    """Its root disk, its ephemeral disk and its swap together."""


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
    refusal: str | None = None
    """Why Nova refuses the alias, whichever host it is tried on."""


@dataclass(frozen=True, slots=True)
class Request:
    """What a flavor asks of a host."""

    asks: tuple[Ask, ...]
    traits: Traits
    vcpus: int
    memory_mib: int
    sizes: Mapping[str, int]
    """What it asks of the root provider, by resource class."""
    isolate: bool
    numa_nodes: int | None
    """The guest's NUMA nodes, or None if it has no NUMA topology."""
    numa_policy: str | None
    unchecked: tuple[str, ...]
    """The properties that can keep it off a host, and that the Hypervisors do not show."""


AliasCounts = Mapping[tuple[Alias, ...], int]
"""How many hosts have each list of aliases."""


def alias_counts(fleet: Iterable[FleetHost]) -> AliasCounts:
    return Counter(host.aliases for host in fleet)


def parse(flavor: Flavor, configurations: AliasCounts) -> Request:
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
        f"resources{g}:{name}" for (g, name), n in amounts.items() if n and name == _ENCRYPTION
    )
    asks = [
        Ask(name, count, traits=groups[group] if group else None)
        for (group, name), count in amounts.items()
        if count and name not in _NOT_DEVICES
    ]
    asks += _aliases(specs[_ALIAS], configurations) if _ALIAS in specs else ()
    cpus = Counter[str]()
    for (_, name), count in amounts.items():
        cpus[name] += count
    _check_cpus(flavor, cpus)
    is_dedicated = specs.get("hw:cpu_policy", "shared") != "shared" or cpus["PCPU"]
    is_pinned = is_dedicated or "hw:mem_page_size" in specs or "hw:pmem" in specs
    nodes = _number("hw:numa_nodes", specs["hw:numa_nodes"]) if "hw:numa_nodes" in specs else None
    return Request(
        tuple(asks),
        groups[""],
        vcpus=amounts.get(("", "VCPU"), flavor.vcpus),
        memory_mib=amounts.get(("", "MEMORY_MB"), flavor.memory_mib),
        sizes=_sizes(flavor, {name: n for (_, name), n in amounts.items() if name in SIZE_CLASSES}),
        isolate=specs.get("group_policy") == "isolate",
        numa_nodes=nodes or (1 if is_pinned else None),
        numa_policy=specs.get(_POLICY),
        unchecked=(*unchecked, *(["free pinned CPUs and pages"] if is_pinned else ())),
    )


def _sizes(flavor: Flavor, stated: Mapping[str, int]) -> dict[str, int]:
    """An amount in the extra specs takes the place of the flavor's own."""
    specs = flavor.properties
    sizes = {MEMORY: flavor.memory_mib, DISK: flavor.disk_gb}
    if stated.get(PCPU) or specs.get("hw:cpu_policy") == "dedicated":
        for_emulator = specs.get("hw:emulator_threads_policy") == "isolate"
        pinned = stated.get(PCPU) or stated.get(VCPU) or flavor.vcpus
        sizes |= {**stated, VCPU: 0, PCPU: pinned + for_emulator}
    elif specs.get("hw:cpu_policy") == "mixed":  # Its masks say how its CPUs are split.
        sizes |= stated
    else:
        sizes |= {VCPU: flavor.vcpus, **stated}
    return {name: amount for name, amount in sizes.items() if amount}


def _check_cpus(flavor: Flavor, amounts: Counter[str]) -> None:
    """Raise for the ways of asking for CPUs that Nova's API refuses together."""
    # Without a flavor of Nova's, resources:VCPU is how the size is given.
    asked = [
        name for name in ("VCPU", "PCPU") if amounts[name] and (flavor.vcpus or name == "PCPU")
    ]
    keys = [f"resources:{name}" for name in asked]
    if amounts["VCPU"] and amounts["PCPU"]:
        keys = ["resources:VCPU", "resources:PCPU"]
    elif keys and "hw:cpu_policy" in flavor.properties:
        keys.append("hw:cpu_policy")
    if keys[1:]:
        raise BadInput("BadFlavor", f"Nova refuses {keys[0]} beside {keys[1]}", "Drop one of them.")


def _aliases(value: str, configurations: AliasCounts) -> list[Ask]:
    """Nova's API defines the aliases, and should agree with most of the compute hosts."""
    asks = []
    for part in value.split(","):
        name, colon, count = (each.strip() for each in part.partition(":"))
        if not (name and colon):
            raise _bad(_ALIAS, value, "Write it as NAME:COUNT, with commas between several.")
        definitions = Counter[tuple[tuple[Alias, ...], str | None]]()
        for aliases, hosts in configurations.items():
            if named := tuple(each for each in aliases if each.name == name):
                definitions[named, _refusal(aliases, named)] += hosts
        most, refusal = max(definitions, key=definitions.__getitem__, default=((), None))
        asks.append(Ask(one_line(name), _number(_ALIAS, count), most, refusal=refusal))
    return [each for each in asks if each.count]


def _refusal(aliases: Sequence[Alias], named: Sequence[Alias]) -> str | None:
    """Say why Nova refuses an alias. Two definitions that clash spoil all of the file's aliases."""
    if named[1:] and named[0].in_placement:
        return f"The alias {named[0].name} is defined twice, which pci_in_placement forbids."
    first: dict[str, Alias] = {}
    for alias in aliases:
        earlier = first.get(alias.name)
        if earlier is None:
            first[alias.name] = alias
        elif not alias.device_type or _clash(earlier, alias):
            return (
                f"The alias {alias.name} is defined twice without the same device_type and "
                "numa_policy, so Nova refuses every alias."
            )
    return None


def _clash(first: Alias, second: Alias) -> bool:
    return (first.device_type, first.numa_policy) != (second.device_type, second.numa_policy)


def _number(key: str, value: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
        raise _bad(key, value, "It needs a whole number.")
    return int(value)


def _bad(key: str, value: str, remedy: str) -> BadInput:
    cause = f"The property {one_line(key, 100)} cannot be {one_line(repr(value), 100)}"
    return BadInput("BadFlavor", cause, remedy)
