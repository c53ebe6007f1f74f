"""From a host to what should be published for it."""

from collections.abc import Sequence

from node_agent.model.host import Host
from node_agent.model.intent import Intent, Offer, SeenGpu
from node_agent.policy import offers, traits


def intend(
    host: Host,
    gpus: tuple[SeenGpu, ...],
    backend: str | None,
    mdev_types: Sequence[str] = (),
    warnings: tuple[str, ...] = (),
) -> Intent:
    seen = {gpu.address: gpu for gpu in gpus}
    offered: list[Offer] = []
    not_offered = []
    unsure = set(host.hardware.unidentified)
    for gpu in host.gpus:
        decision = offers.decide(gpu, seen[gpu.address], backend, mdev_types)
        offered += decision.offers
        if decision.why_not:
            not_offered.append(f"{gpu.address} is not offered: {decision.why_not}")
        if decision.unsure or not gpu.complete:
            unsure.add(gpu.address)
    return Intent(
        host=host,
        gpus=gpus,
        backend=backend,
        root_traits=traits.root_traits(gpus, backend),
        offers=tuple(offered),
        unsure=frozenset(unsure),
        not_offered=tuple(not_offered),
        warnings=warnings,
    )
