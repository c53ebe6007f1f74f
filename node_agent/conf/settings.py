"""All the options' values, typed and frozen. Nothing outside conf/ sees oslo.config."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Self, TypeVar

from node_agent.conf.api import ApiOptions
from node_agent.conf.default import DefaultOptions
from node_agent.conf.devices import DeviceOptions
from node_agent.conf.discovery import DiscoveryOptions
from node_agent.conf.group import Group
from node_agent.conf.health import HealthOptions
from node_agent.conf.kubernetes import KubernetesOptions
from node_agent.conf.libvirt import LibvirtOptions
from node_agent.conf.nova import NovaOptions
from node_agent.conf.placement import PlacementOptions
from node_agent.conf.placement_login import PlacementLogin
from node_agent.conf.topology import TopologyOptions
from node_agent.conf.vendor_files import VendorFileOptions

G = TypeVar("G", bound=Group)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The configuration at one moment. A reload makes a new one."""

    default: DefaultOptions
    discovery: DiscoveryOptions
    libvirt: LibvirtOptions
    kubernetes: KubernetesOptions
    placement: PlacementOptions
    nova: NovaOptions
    health: HealthOptions
    devices: DeviceOptions
    api: ApiOptions
    topology: TopologyOptions
    vendor_files: VendorFileOptions
    features: tuple[Group, ...]
    debug: bool
    placement_login: Callable[[], PlacementLogin] | None
    """Logs in to Placement. It is None if Placement is disabled or has no credentials."""

    @property
    def host(self) -> str:
        return self.default.host

    @property
    def state_path(self) -> str:
        return self.default.state_path

    @property
    def root_provider(self) -> str:
        return self.placement.root_provider or self.host

    @property
    def api_socket(self) -> str:
        return self.api.socket or os.path.join(self.state_path, "api.sock")

    def of(self, group: type[G]) -> G:
        """Return the values of a feature's group."""
        return next(each for each in self.features if isinstance(each, group))

    def with_group(self, group: Group) -> Self:
        """Return these settings with other values for a feature's group."""
        return replace(self, features=(group, *self.features))


CORE_GROUPS: dict[str, type[Group]] = {
    each.name: each.type
    for each in fields(Settings)
    if isinstance(each.type, type) and issubclass(each.type, Group)
}
"""The core's groups, by the name of their field in Settings."""
