"""The onboarding checks of what has been published to the Hypervisor and to Placement."""

from node_agent.features.lifecycle.policy.checks import Outcome
from node_agent.model.check import Result
from node_agent.model.gpu import Gpu
from node_agent.model.hypervisor import Hypervisor
from node_agent.model.provider import ProviderTree
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import counted, listed, one_line
from node_agent.policy import holders, providers, published, traits


def in_hypervisor(gpu: Gpu, current: Hypervisor | None) -> Outcome:
    if current is None:
        return Result.SKIP, "[kubernetes] enabled is false."
    entry = published.device_at(current.status, gpu.address)
    names = {kind.name for kind in entry.mdev_types} if entry else set()
    if entry is None or names != {kind.name for kind in gpu.mdev_types}:
        what = "it" if entry is None else "its mdev types"
        remedy = "Run `node-agent sync`, and patch the CRD if that says so."
        return Result.FAIL, f"status.gpuDevices does not show {what}. {remedy}"
    return Result.PASS, f"status.gpuDevices shows it, with {counted(len(names), 'mdev type')}."


def in_placement(snapshot: Snapshot, gpu: Gpu, tree: ProviderTree | None) -> Outcome:
    if tree is None:
        return Result.SKIP, "[placement] enabled is false."
    if tree.root is None:
        remedy = "Start nova-compute, or check [placement] root_provider and owner."
        return Result.FAIL, f"Placement has no root provider for {tree.name}. {remedy}"
    seen = snapshot.card_of(gpu.address)
    assert seen
    wanted = [(tree.root, traits.root_traits([seen], snapshot.backend))]
    for child, device, card in holders.gpu_providers(snapshot, tree):
        if card == gpu.address and (device.is_mdev_parent or providers.is_own(child)):
            wanted.append((child, seen.traits))
    for provider, names in wanted:
        if lacking := sorted(names - provider.traits):
            message = f"{one_line(provider.name)} lacks {listed(lacking)}."
            return Result.FAIL, f"{message} Run `node-agent sync`, and find out what removes them."
    return Result.PASS, f"Placement has {listed(sorted(wanted[0][1]))}."
