"""`status.gpu`, and the document that `discover` prints."""

from node_agent.model.health import HostHealth
from node_agent.model.host import Host
from node_agent.policy import describe, vendors
from node_agent.policy.describe import Json, known
from node_agent.policy.topology import links


def details(host: Host) -> Json:
    more = known(
        topology=links.describe(links.of(host)), vendorDevices=vendors.describe(host) or None
    )
    return describe.details(host) | more


def inventory(host: Host, health: HostHealth) -> Json:
    view = host.libvirt.view
    return known(
        gpuDevices=list(describe.gpu_devices(host, health).values()),
        gpu=details(host),
        domainCapabilities=describe.domain_capabilities(view) if view else None,
        nodeDevices=describe.node_devices(view) if view else None,
        warnings=warnings(host),
    )


def warnings(host: Host) -> list[str]:
    """Not the kernel log's: listing the GPUs needs no root, and reading that mostly does."""
    problem = host.signals.dcgm.problem if host.signals.dcgm else None
    files = (each.message for each in host.vendor.findings)
    return [*host.warnings, *filter(None, [problem]), *files]
