"""Moves a GPU's whole IOMMU group to VFIO, and back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from oslo_config import cfg

from node_agent.agent import survey
from node_agent.control.drivers import Drivers
from node_agent.features.lifecycle import smoke_tests
from node_agent.features.vfio import policy as rules
from node_agent.host.iommu_group import read_member, vfio_driver
from node_agent.host.sysroot import open_sysroot
from node_agent.model.binding import Binding, Member, Rebinding
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Function, Gpu
from node_agent.model.pci import GroupMember, PciAddress, is_vfio_driver
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy.health import manual
from node_agent.state.locks import OPERATION
from node_agent.state.store import Store


@dataclass(slots=True)
class Result:
    changes: list[Rebinding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def bind(conf: cfg.ConfigOpts, address: str, dry_run: bool, at_boot: bool = False) -> Result:
    """All or nothing: after a failure, what had been moved is put back."""
    root, store = open_sysroot(conf.discovery.sysroot), survey.open_store(conf, dry_run)
    with store.exclusively(OPERATION):
        snapshot = survey.look_only(conf)[0]
        gpu = _gpu(snapshot, address)
        members = [read_member(root, each) for each in _group(gpu)]
        moving = [member for member in members if not is_vfio_driver(member.driver)]
        if not moving:
            return Result()
        _refuse((*rules.held(snapshot, members, at_boot), *rules.needed_by_host(moving)))
        targets = {
            each.address: vfio_driver(root, snapshot.host.hardware.kernel, each) for each in moving
        }
        if not dry_run:
            targets = _bind(conf, store, gpu, moving, targets)
    return Result([Rebinding(each.address, each.driver, targets[each.address]) for each in moving])


def restore(conf: cfg.ConfigOpts, address: str, dry_run: bool) -> Result:
    root, store = open_sysroot(conf.discovery.sysroot), survey.open_store(conf, dry_run)
    with store.exclusively(OPERATION):
        snapshot = survey.look_only(conf)[0]
        gpu = _gpu(snapshot, address)
        members = [read_member(root, each) for each in _group(gpu)]
        recorded = store.read().bindings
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
            _refuse(rules.held(snapshot, members))
        if not dry_run:
            _refuse(_put_back(conf, store, former))
    result = Result(changes)
    if str(gpu.address) in conf.vfio.bind:
        result.warnings.append(
            f"[vfio] bind names {gpu.address}, so the service's next start binds it again."
        )
    return result


def hostdev(conf: cfg.ConfigOpts, text: str) -> tuple[str, list[str]]:
    """For a card, one of its VFs, or another member of its group. Also returns warnings."""
    snapshot, address = survey.look_only(conf)[0], manual.parse_address(text)
    for gpu in snapshot.host.gpus:
        others = [
            each
            for each in (gpu.iommu_group.others if gpu.iommu_group else ())
            if not each.is_bridge
        ]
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


def _gpu(snapshot: Snapshot, text: str) -> Gpu:
    address = manual.parse_address(text)
    if gpu := next((each for each in snapshot.host.gpus if each.address == address), None):
        return gpu
    raise manual.no_such_gpu(address, [each.address for each in snapshot.host.gpus])


def _group(gpu: Gpu) -> list[PciAddress]:
    if gpu.iommu_group is None:
        remedy = "Turn VT-d or AMD-Vi on in the firmware, and on Intel boot with intel_iommu=on."
        raise Refused("NoIommuGroup", f"{gpu.address} has no IOMMU group", remedy)
    if not gpu.complete:
        raise Refused(
            "DeviceUnreadable", f"{gpu.address} cannot be read whole", "See `node-agent doctor`."
        )
    return sorted(
        (gpu.address, *(each.address for each in gpu.iommu_group.others if not each.is_bridge))
    )


def _refuse(errors: Iterable[AgentError]) -> None:
    if found := list(errors):
        worst = max(found, key=lambda error: error.exit_status)
        raise type(worst)(worst.reason, " ".join(map(str, found)), "")


def _bind(
    conf: cfg.ConfigOpts,
    store: Store,
    gpu: Gpu,
    moving: list[Member],
    modules: Mapping[PciAddress, str],
) -> dict[PciAddress, str]:
    drivers = Drivers(smoke_tests.machine(conf))
    for member in moving:
        drivers.check_permitted(member.address)
    targets = {address: drivers.load(module) for address, module in modules.items()}
    with store.update() as state:
        for member in moving:
            # After a crash it may be between two drivers, and the record knows the first.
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
        hanging = touched[-1:] if error.reason == "DeviceBusy" else []
        failures = _put_back(conf, store, {k: v for k, v in former.items() if k not in hanging})
        outcome = "Nothing stays changed."
        if hanging or failures:
            outcome = f"Afterwards run `node-agent vfio restore {gpu.address}`."
        raise Refused(error.reason, " ".join(map(str, (error, *failures))), outcome) from None
    return targets


def _put_back(
    conf: cfg.ConfigOpts, store: Store, former: Mapping[PciAddress, Binding]
) -> list[AgentError]:
    """All leave VFIO first: the kernel gives no host driver a member of a group that VFIO uses."""
    drivers, failures = Drivers(smoke_tests.machine(conf)), {}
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
                with store.update() as state:
                    state.bindings.pop(address, None)
        except AgentError as error:
            failures[address] = error
    return list(failures.values())
