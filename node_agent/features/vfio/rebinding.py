"""`vfio bind` and `vfio restore`."""

from dataclasses import replace

import msgspec

from node_agent.agent import binding
from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes, Failure
from node_agent.control.drivers import Drivers
from node_agent.documents import Document
from node_agent.features.vfio.settings import FENCE_SOURCE, VfioOptions
from node_agent.model.errors import AgentError, Refused, joined
from node_agent.model.gpu import Gpu
from node_agent.model.pci import PciAddress, is_vfio_driver
from node_agent.model.reasons import Reason
from node_agent.model.task import Impact, Purpose, Reach
from node_agent.policy.health import manual
from node_agent.policy.iommu_groups import needed_by_host

REBINDING = Purpose(
    "vfio", FENCE_SOURCE, "Its driver is being changed", Impact.RESHAPE, Reach.GROUP
)

_TO_VFIO = "toVfio"
"""The task's one note, which says in which direction the group is moving."""


class Rebinding(Document):
    """One function's move from one driver to another. None stands for no driver."""

    device: PciAddress
    old: str | None = msgspec.field(name="from")
    new: str | None = msgspec.field(name="to")

    def __str__(self) -> str:
        return f"{self.device}: {self.old or 'no driver'} -> {self.new or 'no driver'}"


class Rebindings(Document):
    """The result of `bind` or `restore`."""

    changes: list[Rebinding]
    dry_run: bool
    warnings: list[str]
    errors: list[Failure]

    @classmethod
    def of(cls, changes: list[Rebinding], result: Changes) -> "Rebindings":
        return cls(changes, result.dry_run, result.warnings, result.errors)


def bind(agent: Agent, address: PciAddress, force: bool = False) -> Rebindings:
    """Bind a GPU's whole IOMMU group to VFIO. After a failure, what was moved is put back."""
    return _bind(agent, _gpu_at(agent, address), REBINDING, force)


def bind_as_configured(agent: Agent, address: PciAddress) -> Rebindings:
    """Bind a GPU that the configuration names, which a reboot has taken from VFIO."""
    agent.scanner.scan()
    gpu = _gpu_at(agent, address)
    has_vgpu = agent.snapshot().usage.cards[address].has_vgpu
    purpose = replace(REBINDING, impact=Impact.MAKE_ROOM if has_vgpu else Impact.RESTORE)
    return _bind(agent, gpu, purpose, force=False)


def restore(agent: Agent, address: PciAddress, force: bool = False) -> Rebindings:
    """Put the group back on the drivers that it had before the agent bound it."""
    gpu = _gpu_at(agent, address)
    result = Changes.none(agent.dry_run)
    is_unfinished = _is_unfinished(agent, address, result)
    members = binding.read_members(agent, gpu)
    recorded = agent.store.read().bindings
    former = {m.address: recorded[m.address] for m in members if m.address in recorded}
    if not former and is_vfio_driver(gpu.driver):
        cause = f"The agent has not bound {address}, and knows no former driver"
        raise Refused("NotBoundByAgent", cause, "Undo it where it was set up.")
    changes = [
        Rebinding(member.address, member.driver, former[member.address].driver)
        for member in members
        if member.address in former and member.driver != former[member.address].driver
    ]
    if changes or is_unfinished:
        if not agent.dry_run:
            Drivers(agent.machine).check_permitted(address)
        with agent.acquire(address, REBINDING, result, force) as task:
            if not agent.dry_run:
                task.begin({_TO_VFIO: False})
                binding.put_back(agent, former)
                task.report(
                    "Its IOMMU group has its former drivers again.", list(map(str, changes))
                )
    elif not agent.dry_run:
        binding.put_back(agent, former)  # No driver changes, and only the record goes.
    if address in agent.settings.of(VfioOptions).bind:
        again = f"[vfio] bind names {address}, so the service's next start binds it again."
        result.warnings.append(again)
    return Rebindings.of(changes, result)


def finish(agent: Agent, address: PciAddress) -> None:
    """Finish a move that was cut short."""
    agent.scanner.scan()
    notes = agent.scanner.card(address).tasks[FENCE_SOURCE].notes
    move = bind if notes.get(_TO_VFIO) else restore
    move(agent, address)


def _bind(agent: Agent, gpu: Gpu, purpose: Purpose, force: bool) -> Rebindings:
    result = Changes.none(agent.dry_run)
    is_unfinished = _is_unfinished(agent, gpu.address, result)
    moving = binding.not_on_vfio(agent, gpu)
    if not (moving or is_unfinished):
        return Rebindings.of([], result)
    agent.tasks.require(gpu.address, purpose, force)
    if needed := list(needed_by_host(moving)):
        raise joined(needed)
    find_drivers = binding.vfio_modules if agent.dry_run else binding.load_vfio_drivers
    targets = find_drivers(agent, moving)
    changes = [Rebinding(m.address, m.driver, targets[m.address]) for m in moving]
    if agent.dry_run:
        return Rebindings.of(changes, result)
    with agent.acquire(gpu.address, purpose, result, force) as task:
        drivers_before = _drivers(agent, gpu)
        task.begin({_TO_VFIO: True})
        try:
            binding.move_to_vfio(agent, gpu)
        except AgentError as error:
            is_as_before = _drivers(agent, gpu) == drivers_before and not task.is_resumed
            if is_as_before and error.reason != Reason.DEVICE_BUSY:
                task.mark_intact()
            raise
        task.report("Its IOMMU group is bound to VFIO.", list(map(str, changes)))
    return Rebindings.of(changes, result)


def _gpu_at(agent: Agent, address: PciAddress) -> Gpu:
    host = agent.snapshot().host
    if gpu := host.gpu(address):
        return gpu
    raise manual.no_such_gpu(address, [each.address for each in host.gpus])


def _is_unfinished(agent: Agent, address: PciAddress, result: Changes) -> bool:
    """Close out what an earlier run has left, and return whether the group is half moved."""
    agent.tasks.close_out([address], result)
    task = agent.scanner.card(address).tasks.get(FENCE_SOURCE)
    return bool(task and task.has_touched_card)


def _drivers(agent: Agent, gpu: Gpu) -> list[str | None]:
    return [member.driver for member in binding.read_members(agent, gpu)]
