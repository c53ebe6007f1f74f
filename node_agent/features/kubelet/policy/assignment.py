"""Which plugin offers each GPU. One that two would offer, or Nova too, is offered by no plugin."""

from collections.abc import Iterator
from dataclasses import replace

from node_agent.features.kubelet.model import FABRIC, TOPOLOGY, VFIO, KubeletRules
from node_agent.features.kubelet.policy import vfio
from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Gpu
from node_agent.model.pci import PciAddress, is_passthrough_driver
from node_agent.model.snapshot import Snapshot
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.doctor.subject import Subject
from node_agent.policy.nova import inventory

NOVA = "Nova"


def assign(snapshot: Snapshot, rules: KubeletRules) -> tuple[Snapshot, list[Finding]]:
    """Without nova.conf, the agent's own providers give way to the plugins."""
    subject, served, findings = Subject(snapshot, builds=False), {}, []
    for gpu in snapshot.host.gpus:
        plugins = list(_plugins(snapshot, rules, gpu))
        takers = [*plugins, *([NOVA] if plugins and _is_novas(subject, gpu) else ())]
        if len(takers) > 1:
            findings.append(_conflict(gpu.address, takers))
        elif plugins:
            served[gpu.address] = plugins[0]
    contested = {each.device for each in findings if snapshot.host.nova.absent}
    offering = replace(
        snapshot.offering,
        offers=tuple(
            o for o in snapshot.offering.offers if not (o.gpu in served or o.gpu in contested)
        ),
        why_not={a: why for a, why in snapshot.offering.why_not.items() if a not in served},
    )
    # A card that is gone is in no plugin's list either.
    verdicts = {
        address: replace(gpu, fence=replace(gpu.fence, by_kubelet=True))
        if gpu.fence and (address in served or (not gpu.present and snapshot.host.nova.absent))
        else gpu
        for address, gpu in snapshot.health.gpus.items()
    }
    health = replace(snapshot.health, gpus=verdicts)
    return replace(snapshot, served=served, offering=offering, health=health), findings


def _plugins(snapshot: Snapshot, rules: KubeletRules, gpu: Gpu) -> Iterator[str]:
    board = snapshot.host.board
    for_containers = not (is_passthrough_driver(gpu.driver) or gpu.has_vgpu or gpu.vfs)
    by_default = {
        VFIO: any(True for _ in vfio.kinds(gpu)),
        TOPOLOGY: gpu.id.vendor == NVIDIA and for_containers,
        FABRIC: bool(board and gpu.address in board.modules),
    }
    for plugin, usually in by_default.items():
        named = rules.gpus.get(plugin)
        if plugin in rules.plugins and (usually if named is None else gpu.address in named):
            yield plugin


def _is_novas(subject: Subject, gpu: Gpu) -> bool:
    sections = ((p, inventory.section_for(subject.config, p.address)) for p in gpu.mdev_parents)
    as_vgpu = any(section and section.type in parent.mdev_available for parent, section in sections)
    return as_vgpu or bool(subject.passed_through(gpu))


def _conflict(gpu: PciAddress, takers: list[str]) -> Finding:
    names = " and ".join(each if each == NOVA else f"the {each} plugin" for each in takers)
    remedies = [f"leave it out of [kubelet] {e}_gpus" for e in takers if e in (VFIO, TOPOLOGY)]
    remedies += ["take it out of nova.conf"] * (NOVA in takers)
    return Finding(
        Code.GPU_HAS_TWO_OWNERS,
        gpu,
        f"{gpu} would be offered by {names}, so no plugin offers it.",
        f"Either {', or '.join(remedies)}, or switch a plugin off.",
    )
