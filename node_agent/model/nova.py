"""nova-compute's GPU configuration. `place` is always a file and line."""

import re
from dataclasses import dataclass

from node_agent.model.finding import Code, Finding

TYPE_PCI, TYPE_PF, TYPE_VF = "type-PCI", "type-PF", "type-VF"

HIGHEST_DOMAIN = 0xFFFF
"""Nova skips a device in a higher PCI domain, as VMD makes them."""

Release = tuple[int, int]
"""Such as (2025, 1)."""


@dataclass(frozen=True, slots=True)
class AddressPattern:
    """A regex each for the domain, bus, slot and function, in zero-padded lower-case hex."""

    fields: tuple[re.Pattern[str], ...]
    single: bool
    """It names one function. If that is a PF, it matches the PF's VFs too."""


@dataclass(frozen=True, slots=True)
class DeviceSpec:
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


@dataclass(frozen=True, slots=True)
class Alias:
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
    place: str
    type: str
    addresses: tuple[str, ...]
    """As written: Nova compares them as text. None at all makes this the default type."""
    resource_class: str
    max_instances: int | None = None


@dataclass(frozen=True, slots=True)
class NovaConfig:
    specs: tuple[DeviceSpec, ...] = ()
    aliases: tuple[Alias, ...] = ()
    mdev_sections: tuple[MdevSection, ...] = ()
    report_in_placement: bool = False
    pci_in_placement: bool = False


_MAKES_OFFERS_UNKNOWN = {
    Code.NOVA_CONFIG_MISSING,
    Code.NOVA_CONFIG_SYNTAX,
    Code.DEVICE_SPEC_INVALID,
    Code.MDEV_CONFIG_INVALID,
    Code.NOVA_NOT_CHECKED,
}


@dataclass(frozen=True, slots=True)
class NovaReading:
    """With neither a configuration nor a finding, there is no Nova here."""

    config: NovaConfig | None = None
    findings: tuple[Finding, ...] = ()

    @property
    def obstacle(self) -> Finding | None:
        """Why what Nova would offer is unknown. What could be read is then only a part."""
        return next((each for each in self.findings if each.code in _MAKES_OFFERS_UNKNOWN), None)

    @property
    def absent(self) -> bool:
        return self.config is None and not self.findings
