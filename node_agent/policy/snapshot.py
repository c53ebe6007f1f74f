"""Works out which traits and providers should be published for a host."""

from collections.abc import Sequence
from dataclasses import replace

from node_agent.model.health import HostHealth
from node_agent.model.host import Host
from node_agent.model.lifecycle import Lifecycle
from node_agent.model.nova import NovaConfig
from node_agent.model.snapshot import Offering, SeenGpu, Snapshot
from node_agent.model.virt import CLOUD_HYPERVISOR
from node_agent.policy import offers, traits, vendors
from node_agent.policy.nova import inventory, matching


def build_snapshot(
    host: Host,
    gpus: tuple[SeenGpu, ...],
    backend: str | None,
    mdev_types: Sequence[str] = (),
    health: HostHealth | None = None,
    lifecycle: Lifecycle | None = None,
) -> Snapshot:
    health, lifecycle = health or HostHealth(), lifecycle or Lifecycle()
    seen = {gpu.address: gpu for gpu in gpus}
    if host.nova.absent:
        offering = offers.by_default(host, seen, backend, mdev_types)
    elif host.nova.config and not host.nova.obstacle:
        offering = _as_nova_would(host, host.nova.config, backend)
    else:
        offering = Offering(known=False)
    doubtful = (
        gpu.address
        for gpu in host.gpus
        if not gpu.complete or offers.awaits_driver(gpu, seen[gpu.address])
    )
    # A card that carries only a test mdev must not be offered as that mdev's type.
    testing = {
        gpu.address
        for gpu in host.gpus
        if gpu.mdevs and all(mdev.uuid in lifecycle.test_mdevs for mdev in gpu.mdevs)
    }
    offered = tuple(offer for offer in offering.offers if offer.gpu not in testing)
    unsure = offering.unsure.union(doubtful, testing, host.hardware.unidentified, health.silent)
    alone = map(vendors.trait, vendors.without_address(host))
    return Snapshot(
        host=host,
        gpus=gpus,
        backend=backend,
        root_traits=traits.root_traits(gpus, backend).union(filter(None, alone)),
        offering=replace(offering, offers=offered, unsure=unsure),
        health=health,
        lifecycle=lifecycle,
    )


def _as_nova_would(host: Host, config: NovaConfig, backend: str | None) -> Offering:
    matches = matching.by_function(config.specs, host.functions)
    pci, refusals = inventory.pci_providers(config, matches)
    mdev = () if backend == CLOUD_HYPERVISOR else inventory.mdev_offers(config, host.gpus)
    # A count that could not be read is not a count of 0.
    unreadable = {
        parent.address
        for gpu in host.gpus
        for parent in gpu.mdev_parents
        if None in parent.mdev_available.values()
    }
    offered = tuple(offer for offer in (*pci, *mdev) if offer.function not in unreadable)
    refused = {each.device: each for each in refusals if each.device}
    why_not = {
        gpu.address: "no device_spec or mdev type in nova.conf offers it" for gpu in host.gpus
    }
    why_not |= {
        gpu.address: f"it can create no {section.type} now, or max_instances leaves it out"
        for gpu in host.gpus
        for _, section in inventory.configured_parents(config, gpu)
    }
    if not config.report_in_placement:
        why_not |= {
            each.card: "nova.conf passes it through without report_in_placement"
            for each in matches.values()
            if each.card in why_not
        }
    why_not |= {
        address: f"nova.conf is wrong ({each.code.name})" for address, each in refused.items()
    }
    for offer in offered:
        why_not.pop(offer.gpu, None)
    return Offering(offered, why_not, unsure=frozenset(refused))
