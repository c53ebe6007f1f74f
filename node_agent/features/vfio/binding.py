"""Moves a GPU's whole IOMMU group to VFIO, and back."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import msgspec

from node_agent.agent.agent import Agent
from node_agent.control.drivers import Drivers
from node_agent.documents import Document
from node_agent.features.vfio import policy as rules
from node_agent.features.vfio.settings import VfioOptions
from node_agent.host import processes
from node_agent.host.iommu_group import read_member, vfio_driver
from node_agent.model.binding import Binding, Member
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Function, Gpu
from node_agent.model.pci import GroupMember, PciAddress, is_vfio_driver
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy import usage
from node_agent.policy.health import manual
from node_agent.policy.usage import Asker
from node_agent.state.locks import OPERATION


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


def bind(agent: Agent, address: PciAddress, at_boot: bool = False) -> Rebindings:
    """Bind a GPU's whole IOMMU group to VFIO. After a failure, what was moved is put back."""
    with agent.store.exclusively(OPERATION):
        snapshot = agent.scan()
        gpu, members = _read_group(agent, snapshot, address)
        if not (moving := _not_on_vfio(members)):
            return Rebindings([], agent.dry_run, [])
        # At boot, a shut-off guest that has the whole card is no obstacle: it needs this binding.
        _refuse((*_in_use(agent, gpu, Asker(restores=at_boot)), *rules.needed_by_host(moving)))
        return Rebindings(move_to_vfio(agent, gpu), agent.dry_run, [])


def check_group(agent: Agent, gpu: Gpu) -> None:
    """Refuse if the host needs a member of the group. The card's VFs and mdevs do not count."""
    moving = _not_on_vfio(_members(agent, gpu))
    bare = [replace(m, vfs=0, mdevs=0) if m.address == gpu.address else m for m in moving]
    _refuse(rules.needed_by_host(bare))


def move_to_vfio(agent: Agent, gpu: Gpu) -> list[Rebinding]:
    """Bind the group. The caller holds the operation's lock, and has asked who uses the card."""
    moving = _not_on_vfio(_members(agent, gpu))
    _refuse(rules.needed_by_host(moving))
    root, kernel = agent.sources.root, agent.snapshot().host.hardware.kernel
    targets = {each.address: vfio_driver(root, kernel, each) for each in moving}
    if not agent.dry_run:
        targets = _bind(agent, gpu, moving, targets)
    return [Rebinding(each.address, each.driver, targets[each.address]) for each in moving]


def move_to_host(agent: Agent, gpu: Gpu, driver: str) -> None:
    """Bind the card to a host driver, and its group's other members to those that they had."""
    recorded = agent.store.read().bindings
    former = {m.address: recorded[m.address] for m in _other_members(gpu) if m.address in recorded}
    _refuse(_put_back(agent, {gpu.address: Binding(driver, None), **former}))


def restore(agent: Agent, address: PciAddress) -> Rebindings:
    """Put the group back on the drivers that it had before the agent bound it."""
    with agent.store.exclusively(OPERATION):
        gpu, members = _read_group(agent, agent.scan(), address)
        recorded = agent.store.read().bindings
        former = {
            each.address: recorded[each.address] for each in members if each.address in recorded
        }
        if not former and is_vfio_driver(gpu.driver):
            cause = f"The agent has not bound {gpu.address}, and knows no former driver"
            raise Refused("NotBoundByAgent", cause, "Undo it where it was set up.")
        changes = [
            Rebinding(each.address, each.driver, former[each.address].driver)
            for each in members
            if each.address in former and each.driver != former[each.address].driver
        ]
        if changes:
            _refuse(_in_use(agent, gpu, usage.ANYONE))
        if not agent.dry_run:
            _refuse(_put_back(agent, former))
    again = f"[vfio] bind names {gpu.address}, so the service's next start binds it again."
    is_named = gpu.address in agent.settings.of(VfioOptions).bind
    return Rebindings(changes, agent.dry_run, [again] if is_named else [])


def hostdev(snapshot: Snapshot, address: PciAddress) -> tuple[str, list[str]]:
    """Return the XML and warnings for a card, one of its VFs, or another member of its group."""
    for gpu in snapshot.host.gpus:
        others = _other_members(gpu)
        functions: list[Function | GroupMember] = [*gpu.functions, *others]
        for function in functions:
            if function.address == address:
                _group(gpu)
                blocking = [each.address for each in others if each.blocks_vfio]
                warning = f"{listed(blocking)} is in its IOMMU group, and must be on VFIO too."
                needed = blocking and address == gpu.address
                # A vGPU of NVIDIA's vendor VFIO framework must stay on its driver.
                stays = any(vf.address == address and vf.vendor_vfio for vf in gpu.vfs)
                xml = rules.hostdev(address, managed=not (stays or is_vfio_driver(function.driver)))
                return xml, [warning] if needed else []
    raise manual.no_such_gpu(address, snapshot.health.gpus)


def _read_group(agent: Agent, snapshot: Snapshot, address: PciAddress) -> tuple[Gpu, list[Member]]:
    if gpu := next((each for each in snapshot.host.gpus if each.address == address), None):
        return gpu, _members(agent, gpu)
    raise manual.no_such_gpu(address, [each.address for each in snapshot.host.gpus])


def _members(agent: Agent, gpu: Gpu) -> list[Member]:
    return [read_member(agent.sources.root, each) for each in _group(gpu)]


def _not_on_vfio(members: Iterable[Member]) -> list[Member]:
    return [member for member in members if not is_vfio_driver(member.driver)]


def _in_use(agent: Agent, gpu: Gpu, asker: Asker) -> list[AgentError]:
    holders = processes.with_open(agent.sources.root, _group(gpu))
    found = usage.with_processes(agent.reread(allocations=True).usage, gpu.address, holders)
    obstacles = usage.why_not_reconfigure(found, usage.group_of(found, gpu), asker)
    return [each.error() for each in obstacles]


def _group(gpu: Gpu) -> list[PciAddress]:
    if gpu.iommu_group is None:
        remedy = "Turn VT-d or AMD-Vi on in the firmware, and on Intel boot with intel_iommu=on."
        raise Refused("NoIommuGroup", f"{gpu.address} has no IOMMU group", remedy)
    if not gpu.complete:
        cause = f"{gpu.address} cannot be read whole"
        raise Refused("DeviceUnreadable", cause, "See `node-agent doctor`.")
    return sorted((gpu.address, *(each.address for each in _other_members(gpu))))


def _other_members(gpu: Gpu) -> list[GroupMember]:
    members = gpu.iommu_group.others if gpu.iommu_group else ()
    return [each for each in members if not each.is_bridge]


def _refuse(errors: Iterable[AgentError]) -> None:
    """Raise one error that joins all of these, if there are any."""
    if found := list(errors):
        worst = max(found, key=lambda error: error.exit_status)
        raise type(worst)(worst.reason, " ".join(map(str, found)), "")


def _bind(
    agent: Agent, gpu: Gpu, moving: list[Member], modules: Mapping[PciAddress, str]
) -> dict[PciAddress, str]:
    drivers = Drivers(agent.machine)
    for member in moving:
        drivers.check_permitted(member.address)
    targets = {address: drivers.load(module) for address, module in modules.items()}
    with agent.store.update() as state:
        for member in moving:
            # After a crash it may be between two drivers, so keep the recorded one.
            if member.address not in state.bindings or not is_vfio_driver(member.override):
                state.bindings[member.address] = Binding(member.driver, member.override)
        former = {member.address: state.bindings[member.address] for member in moving}
    touched = []
    try:
        for member in moving:
            touched.append(member.address)
            drivers.move(member.address, targets[member.address], targets[member.address])
    except AgentError as error:
        # The kernel keeps a device locked during an unbind, and finishes that whenever it can.
        hanging = touched[-1:] if error.reason == Reason.DEVICE_BUSY else []
        failures = _put_back(agent, {k: v for k, v in former.items() if k not in hanging})
        outcome = "Nothing stays changed."
        if hanging or failures:
            outcome = f"Afterwards run `node-agent vfio restore {gpu.address}`."
        raise Refused(error.reason, " ".join(map(str, (error, *failures))), outcome) from None
    return targets


def _put_back(agent: Agent, former: Mapping[PciAddress, Binding]) -> list[AgentError]:
    """Restore the former drivers, and return the failures.

    All members leave VFIO first: the kernel binds no host driver in a group that VFIO uses.
    """
    drivers, failures = Drivers(agent.machine), {}
    for address, binding in former.items():
        try:
            if drivers.current(address) != binding.driver:
                drivers.move(address, None, None)
        except AgentError as error:
            failures[address] = error
    for address, binding in former.items():
        try:
            if address not in failures:
                drivers.move(
                    address, binding.driver and drivers.load(binding.driver), binding.override
                )
                with agent.store.update() as state:
                    state.bindings.pop(address, None)
        except AgentError as error:
            failures[address] = error
    return list(failures.values())
