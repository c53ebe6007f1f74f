"""nova-compute's GPU configuration. `place` is always a file and line."""

import re
from dataclasses import dataclass

from node_agent.model.finding import Code, Finding

TYPE_PCI, TYPE_PF, TYPE_VF = "type-PCI", "type-PF", "type-VF"

HIGHEST_DOMAIN = 0xFFFF
"""Nova skips devices in higher PCI domains, such as those that Intel VMD creates."""

Release = tuple[int, int]
"""An OpenStack release, such as (2025, 1)."""


@dataclass(frozen=True, slots=True)
class AddressPattern:
    """The addresses that a device_spec matches."""

    fields: tuple[int, ...]
    """A bit mask each of the matching domains, buses, slots and functions."""
    single: bool
    """Whether it names exactly one function. If that is a PF, it matches the PF's VFs too."""


@dataclass(frozen=True, slots=True)
class DeviceSpec:
    """One `[pci] device_spec` entry."""

    place: str
    address: AddressPattern | None
    """None for a spec that names a network interface."""
    vendor: str | None = None
    product: str | None = None
    resource_class: str | None = None
    traits: frozenset[str] = frozenset()
    managed: bool = True
    live_migratable: bool | None = None
    one_time_use: bool | None = None
    for_network: bool = False

    @property
    def has_valid_names(self) -> bool:
        """Whether Placement accepts the names of its resource class and traits."""
        names = (*self.traits, self.resource_class or "PGPU")
        return all(re.fullmatch("[A-Z0-9_]{1,255}", name) for name in names)


@dataclass(frozen=True, slots=True)
class Alias:
    """One `[pci] alias` entry."""

    place: str
    name: str
    vendor: str | None = None
    product: str | None = None
    device_type: str | None = None
    numa_policy: str = "legacy"
    resource_class: str | None = None
    traits: frozenset[str] = frozenset()
    live_migratable: bool | None = None


@dataclass(frozen=True, slots=True)
class MdevSection:
    """One enabled mdev type, with the options of its `[mdev_<type>]` section."""

    place: str
    type: str
    addresses: tuple[str, ...]
    """The parents as written, since Nova compares them as text. The default type has none."""
    resource_class: str
    max_instances: int | None = None


@dataclass(frozen=True, slots=True)
class NovaConfig:
    """The GPU options of nova.conf."""

    specs: tuple[DeviceSpec, ...] = ()
    aliases: tuple[Alias, ...] = ()
    mdev_sections: tuple[MdevSection, ...] = ()
    report_in_placement: bool = False
    pci_in_placement: bool | None = None
    """None if it is not set here. It belongs on the controllers, so it may be on all the same."""
    post_copy: str | None = None
    """The place at which live_migration_permit_post_copy is switched on, if it is."""
    refused_aliases: tuple[Alias, ...] = ()
    """The definitions that repeat a name in a way that Nova refuses."""


_MAKES_OFFERS_UNKNOWN = {
    Code.NOVA_CONFIG_MISSING,
    Code.NOVA_CONFIG_SYNTAX,
    Code.DEVICE_SPEC_INVALID,
    Code.MDEV_CONFIG_INVALID,
    Code.NOVA_NOT_CHECKED,
}


@dataclass(frozen=True, slots=True)
class NovaReading:
    """The result of reading nova.conf. A host without Nova has neither a config nor a finding."""

    config: NovaConfig | None = None
    findings: tuple[Finding, ...] = ()
    release: Release | None = None
    """The release that reads these files, if the agent has been told."""

    @property
    def obstacle(self) -> Finding | None:
        """The finding that makes Nova's offers unknown, if any. `config` is then incomplete."""
        return next((each for each in self.findings if each.code in _MAKES_OFFERS_UNKNOWN), None)

    @property
    def absent(self) -> bool:
        return self.config is None and not self.findings
