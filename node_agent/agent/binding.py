"""Moves a GPU's whole IOMMU group to VFIO, and back. The caller has acquired the card."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.control.drivers import Drivers
from node_agent.host.iommu_group import read_member, vfio_driver
from node_agent.model.binding import Binding, Member
from node_agent.model.errors import AgentError, Refused, joined
from node_agent.model.gpu import Gpu
from node_agent.model.pci import TURN_IOMMU_ON, GroupMember, PciAddress, is_vfio_driver
from node_agent.model.reasons import Reason
from node_agent.policy.iommu_groups import needed_by_host
from node_agent.state import locks


def addresses_in_group(gpu: Gpu) -> list[PciAddress]:
    """Return the functions that move together, or raise if that cannot be told."""
    if gpu.iommu_group is None:
        raise Refused("NoIommuGroup", f"{gpu.address} has no IOMMU group", TURN_IOMMU_ON)
    if not gpu.complete:
        cause = f"{gpu.address} cannot be read whole"
        raise Refused("DeviceUnreadable", cause, "See `node-agent doctor`.")
    return sorted((gpu.address, *(member.address for member in other_members(gpu))))


def other_members(gpu: Gpu) -> list[GroupMember]:
    members = gpu.iommu_group.others if gpu.iommu_group else ()
    return [member for member in members if not member.is_bridge]


def read_members(agent: Agent, gpu: Gpu) -> list[Member]:
    return [read_member(agent.sources.root, address) for address in addresses_in_group(gpu)]


def not_on_vfio(agent: Agent, gpu: Gpu) -> list[Member]:
    return [member for member in read_members(agent, gpu) if not is_vfio_driver(member.driver)]


def check_group(agent: Agent, gpu: Gpu) -> None:
    """Raise if the host needs a member of the group. The card's VFs and mdevs do not count."""
    members = [
        replace(member, vfs=0, mdevs=0) if member.address == gpu.address else member
        for member in not_on_vfio(agent, gpu)
    ]
    _raise_any(needed_by_host(members))


def vfio_modules(agent: Agent, members: Iterable[Member]) -> dict[PciAddress, str]:
    """Return the VFIO driver that suits each member."""
    kernel = agent.snapshot().host.hardware.kernel
    return {member.address: vfio_driver(agent.sources.root, kernel, member) for member in members}


def load_vfio_drivers(agent: Agent, members: Iterable[Member]) -> dict[PciAddress, str]:
    """Return each member's driver, loaded. Raise for a missing right or module."""
    drivers = Drivers(agent.machine)
    modules = vfio_modules(agent, members)
    for address in modules:
        drivers.check_permitted(address)
    return {address: drivers.load(module) for address, module in modules.items()}


def move_to_vfio(agent: Agent, gpu: Gpu) -> None:
    """Bind the group to VFIO. After a failure, what was moved is put back."""
    moving = not_on_vfio(agent, gpu)
    _raise_any(needed_by_host(moving))
    targets = load_vfio_drivers(agent, moving)
    former = _record_drivers(agent, moving)
    drivers = Drivers(agent.machine)
    with locks.using_driver(agent.settings.state_path, alone=True):
        for address, driver in targets.items():
            try:
                drivers.move(address, driver, driver)
            except AgentError as error:
                raise _undo(agent, gpu, former, address, error) from None


def move_to_host(agent: Agent, gpu: Gpu, driver: str) -> None:
    """Bind the card to a host driver, and its group's other members to those that they had."""
    recorded = agent.store.read().bindings
    others = (member.address for member in other_members(gpu))
    former = {address: recorded[address] for address in others if address in recorded}
    put_back(agent, {gpu.address: Binding(driver, None), **former})


def put_back(agent: Agent, former: Mapping[PciAddress, Binding]) -> None:
    """Give these functions their former drivers, and forget the record of those."""
    with locks.using_driver(agent.settings.state_path, alone=True):
        _raise_any(_try_to_put_back(agent, former))


def _record_drivers(agent: Agent, members: list[Member]) -> dict[PciAddress, Binding]:
    with agent.store.update() as state:
        for member in members:
            # After a crash it may be between two drivers, so keep the recorded one.
            if member.address not in state.bindings or not is_vfio_driver(member.override):
                state.bindings[member.address] = Binding(member.driver, member.override)
        return {member.address: state.bindings[member.address] for member in members}


def _undo(
    agent: Agent,
    gpu: Gpu,
    former: Mapping[PciAddress, Binding],
    failed: PciAddress,
    error: AgentError,
) -> AgentError:
    """Put the group back after one member has failed, and return the error that says so."""
    # The kernel keeps a device locked during an unbind, and finishes that whenever it can.
    hangs = error.reason == Reason.DEVICE_BUSY
    movable = {address: old for address, old in former.items() if not hangs or address != failed}
    failures = _try_to_put_back(agent, movable)
    outcome = "Nothing stays changed."
    if hangs or failures:
        outcome = f"Afterwards run `node-agent vfio restore {gpu.address}`."
    return Refused(error.reason, " ".join(map(str, (error, *failures))), outcome)


def _try_to_put_back(agent: Agent, former: Mapping[PciAddress, Binding]) -> list[AgentError]:
    """Restore the former drivers, and return the failures.

    All members leave VFIO first: the kernel binds no host driver in a group that VFIO uses.
    """
    drivers = Drivers(agent.machine)
    failures = {}
    for address, binding in former.items():
        try:
            if drivers.current(address) != binding.driver:
                drivers.move(address, None, None)
        except AgentError as error:
            failures[address] = error
    for address, binding in former.items():
        if address in failures:
            continue
        try:
            drivers.move(address, binding.driver and drivers.load(binding.driver), binding.override)
            with agent.store.update() as state:
                state.bindings.pop(address, None)
        except AgentError as error:
            failures[address] = error
    return list(failures.values())


def _raise_any(errors: Iterable[AgentError]) -> None:
    if found := list(errors):
        raise joined(found)
