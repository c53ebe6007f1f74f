"""All the agent's own options, for the loader and for oslo-config-generator."""

from oslo_config import cfg

from node_agent.conf import (
    api,
    default,
    discovery,
    extender,
    health,
    koordinator,
    kubernetes,
    libvirt,
    nova,
    placement,
    topology,
    vendor_files,
    vfio,
)
from node_agent.features.fabric import settings as fabric
from node_agent.features.kubelet import settings as kubelet
from node_agent.features.lifecycle import settings as lifecycle

GROUPS: dict[str, list[cfg.Opt]] = {
    module.GROUP: module.OPTIONS
    for module in (
        default,
        discovery,
        libvirt,
        kubernetes,
        placement,
        nova,
        health,
        lifecycle,
        api,
        topology,
        vfio,
        vendor_files,
        koordinator,
        fabric,
        kubelet,
        extender,
    )
}


def register_opts(conf: cfg.ConfigOpts) -> None:
    for group, options in GROUPS.items():
        conf.register_opts(options, group=None if group == default.GROUP else group)


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    keystoneauth = placement.sample_auth_options() + placement.client_options()
    return list((GROUPS | {placement.GROUP: placement.OPTIONS + keystoneauth}).items())
