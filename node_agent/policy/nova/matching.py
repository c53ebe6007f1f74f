"""Which PCI functions a device_spec matches, and which of those an alias can ask for."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from node_agent.model.nova import (
    HIGHEST_DOMAIN,
    TYPE_PCI,
    TYPE_PF,
    TYPE_VF,
    AddressPattern,
    Alias,
    DeviceSpec,
)
from node_agent.model.pci import PciAddress, PciFunction, PciId
from node_agent.policy import memo
from node_agent.policy.traits import custom_name

LIVE_MIGRATABLE = "HW_PCI_LIVE_MIGRATABLE"
ONE_TIME_USE = "HW_PCI_ONE_TIME_USE"
MANAGED_BY_NOVA = "COMPUTE_MANAGED_PCI_DEVICE"


@dataclass(frozen=True, slots=True)
class Match:
    """A PCI function and the device_spec that matches it."""

    function: PciFunction
    spec: DeviceSpec

    @property
    def card(self) -> PciAddress:
        return self.function.physfn or self.function.address

    @property
    def device_type(self) -> str:
        if self.function.physfn:
            return TYPE_VF
        return TYPE_PF if self.function.sriov_capable else TYPE_PCI

    @property
    def resource_class(self) -> str:
        return self.spec.resource_class or default_class(self.function.id)

    @property
    def traits(self) -> frozenset[str]:
        """The traits that Nova gives the provider, without its own marker traits."""
        flags = {LIVE_MIGRATABLE: self.spec.live_migratable, ONE_TIME_USE: self.spec.one_time_use}
        return self.spec.traits.union(trait for trait, is_set in flags.items() if is_set)


@functools.lru_cache(maxsize=256)
def default_class(pci_id: PciId) -> str:
    return custom_name("PCI", pci_id.vendor, pci_id.product)


def spec_matches(spec: DeviceSpec, function: PciFunction) -> bool:
    if spec.address is None or function.address.domain > HIGHEST_DOMAIN:
        return False
    if spec.vendor not in (None, function.id.vendor):
        return False
    if spec.product not in (None, function.id.product):
        return False
    by_parent = spec.address.single and function.physfn and _is_at(spec.address, function.physfn)
    return bool(by_parent) or _is_at(spec.address, function.address)


def _is_at(pattern: AddressPattern, address: PciAddress) -> bool:
    domains, buses, slots, functions = pattern.fields
    on_bus = buses >> address.bus & slots >> address.slot & functions >> address.function & 1
    return bool(on_bus and domains & 1 << address.domain)


def match(specs: Sequence[DeviceSpec], functions: Iterable[PciFunction]) -> tuple[Match, ...]:
    """Pair each function with the first spec that matches it, if any does."""
    # A host can have a spec for each of a thousand VFs, so those are looked up by address.
    by_address: dict[tuple[int, ...] | None, list[int]] = {None: []}
    for index, spec in enumerate(specs):
        fields = spec.address.fields if spec.address else ()
        is_one = spec.address and spec.address.single and all(f.bit_count() == 1 for f in fields)
        by_address.setdefault(fields if is_one else None, []).append(index)
    found = []
    for function in functions:
        near = (
            by_address.get(_fields_of(each), ())
            for each in (function.address, function.physfn)
            if each
        )
        for index in sorted(itertools.chain(by_address[None], *near)):
            if spec_matches(specs[index], function):
                found.append(Match(function, specs[index]))
                break
    return tuple(found)


@memo.per_host
def by_function(
    specs: tuple[DeviceSpec, ...], functions: tuple[PciFunction, ...]
) -> Mapping[PciAddress, Match]:
    """Return the matches of all of a host's functions, by address."""
    return {each.function.address: each for each in match(specs, functions)}


def _fields_of(address: PciAddress) -> tuple[int, ...]:
    """Return the fields of the pattern that names this address alone."""
    domain = 1 << address.domain if address.domain <= HIGHEST_DOMAIN else 0
    return domain, 1 << address.bus, 1 << address.slot, 1 << address.function


def alias_names(alias: Alias, found: Match) -> bool:
    """Whether the alias means this kind of device, whatever else it asks for."""
    ids = found.function.id
    if not (alias.vendor or alias.product):
        return alias.resource_class == found.resource_class
    return alias.vendor in (None, ids.vendor) and alias.product in (None, ids.product)


def alias_objection(alias: Alias, found: Match, in_placement: bool) -> str | None:
    """Say why the scheduler would not give a guest this device, although the alias names it."""
    if found.device_type != (alias.device_type or found.device_type):
        return f"it asks for {alias.device_type}, and the device is {found.device_type}"
    if found.device_type == TYPE_PF and alias.device_type is None:
        return f"the device is {TYPE_PF}, which Nova gives only to an alias with that device_type"
    if alias.live_migratable not in (None, found.spec.live_migratable):
        return f"its live_migratable is not that of the device_spec at {found.spec.place}"
    if not in_placement:
        return None
    wanted = alias.resource_class or default_class(found.function.id)
    if wanted != found.resource_class:
        return f"it asks for the class {wanted}, and the device has {found.resource_class}"
    return None
