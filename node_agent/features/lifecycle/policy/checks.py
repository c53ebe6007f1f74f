"""The read-only onboarding checks. One that cannot be made is skipped, and never passes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from node_agent.model.check import Check, Result
from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Gpu, Health
from node_agent.model.health import GpuHealth, HealthRules
from node_agent.model.pci import TURN_IOMMU_ON, PciAddress, is_passthrough_driver
from node_agent.model.reasons import FaultReason
from node_agent.model.text import counted, listed
from node_agent.model.virt import CLOUD_HYPERVISOR
from node_agent.policy import capacity
from node_agent.policy.doctor import audit
from node_agent.policy.doctor.context import AuditContext

Outcome = tuple[Result, str]

_VGPU_FINDINGS = (
    *(Code.VFS_DISABLED, Code.VFS_WITHOUT_VGPU, Code.MDEV_ON_VENDOR_VFIO),
    *(Code.MDEV_ON_CLOUD_HYPERVISOR, Code.MDEV_TYPE_UNSUPPORTED, Code.MDEV_ADDRESS_IS_PF),
    *(Code.MDEV_TYPE_UNAVAILABLE, Code.MDEV_NOT_RUNNING, Code.MAX_INSTANCES_TOO_LOW),
)
_GROUP_FINDINGS = (
    *(Code.IOMMU_GROUP_NOT_VIABLE, Code.IOMMU_GROUP_HAS_HOST_DEVICE),
    *(Code.VFIO_NODE_MISSING, Code.UNMANAGED_DEVICE_NOT_BOUND, Code.PASSTHROUGH_PF_HAS_VFS),
    *(Code.DEVICE_ON_WRONG_DRIVER, Code.PLATFORM_KEEPS_DEVICE, Code.DEVICE_OPEN_ON_HOST),
)
_CONFIG_FINDINGS = (
    *(Code.NOVA_CONFIG_MISSING, Code.NOVA_CONFIG_SYNTAX, Code.NOVA_CONFIG_ENCODING),
    *(Code.DEVICE_SPEC_INVALID, Code.ALIAS_INVALID, Code.MDEV_CONFIG_INVALID),
    *(Code.PF_AND_VFS_MATCHED, Code.VFS_MIXED, Code.ONE_TIME_USE_ON_VF),
    *(Code.LIVE_MIGRATABLE_UNSUPPORTED, Code.NOVA_OPTION_MISSPELT, Code.GPU_OFFERED_TWICE),
)
_VENDOR_VFIO_FINDINGS = (Code.VF_WITHOUT_VGPU_TYPE, Code.VGPU_OVERCOMMITTED, Code.VF_TYPES_MIXED)
_MEMORY_FAULTS = ("DoubleBitEcc", "RowRemapFailed", "Xid48", "Xid64", "Xid95", "Xid140")
_SERVICE = "Reset the card, replace it if they return, and run `node-agent unfence --clear-faults`."
_RESEAT = "Check the cards and their slots, or correct [lifecycle]."
_CHECK_NUMA = "Check the firmware's NUMA settings."


@dataclass(frozen=True, slots=True)
class Expected:
    """The GPUs that the configuration says the host must have."""

    count: int | None = None
    models: tuple[str, ...] = ()
    numa_nodes: Mapping[PciAddress, int] = field(default_factory=dict)


class PassiveChecks:
    """The checks of the host and of each GPU that need only the snapshot."""

    def __init__(self, context: AuditContext, rules: HealthRules, expected: Expected) -> None:
        self._context = context
        self._host = context.host
        self._rules = rules
        self._expected = expected
        self._findings = audit.audit_host(context)

    def of_host(self) -> Iterator[Check]:
        expected, found = self._expected, len(self._host.gpus)
        for address in sorted(self._host.hardware.unidentified):
            message = "Its class or ids cannot be read, so it may be a GPU. See the kernel log."
            yield Check("readable", address, Result.FAIL, message)
        for address, verdict in self._context.snapshot.health.gpus.items():
            if not verdict.present:
                yield Check("health", address, *_health(verdict))
        if wrong := [each for each in self._findings if each.code in _CONFIG_FINDINGS]:
            yield Check("nova_conf", None, Result.FAIL, f"{wrong[0].message} {wrong[0].remedy}")
        if expected.count is not None:
            message = f"The host has {counted(found, 'GPU')}, and should have {expected.count}."
            yield Check("gpu_count", None, *_outcome(found == expected.count, message, _RESEAT))
        for address in sorted(expected.numa_nodes.keys() - {g.address for g in self._host.gpus}):
            yield Check("numa_layout", address, Result.FAIL, f"No GPU is there. {_RESEAT}")

    def of_gpu(self, gpu: Gpu) -> Iterator[Check]:
        outcomes = {
            "health": _health(self._context.snapshot.health.gpus[gpu.address]),
            "driver": self._driver(gpu),
            "ecc": self._ecc(gpu),
            "iommu": _iommu(gpu),
            "mdev_types": self._mdev_types(gpu),
            "numa": self._numa(gpu),
            "numa_layout": self._numa_layout(gpu),
            "model": self._model(gpu),
        }
        return (Check(name, gpu.address, *each) for name, each in outcomes.items() if each)

    def vfio_by_members(self, gpu: Gpu) -> Outcome:
        """Check the card's IOMMU group by its members' drivers, without opening it."""
        functions = self._context.passed_through(gpu)
        if finding := self._finding(gpu, _GROUP_FINDINGS):
            return Result.FAIL, f"{finding.message} {finding.remedy}"
        if gpu.iommu_group is None:
            return Result.SKIP, "It has no IOMMU group."
        if not functions:
            return Result.SKIP, "It is not offered for passthrough."
        return Result.PASS, "Judged by its members' drivers, nothing keeps its group from a guest."

    def _finding(self, gpu: Gpu, codes: tuple[Code, ...]) -> Finding | None:
        return next(
            (f for f in self._findings if f.device == gpu.address and f.code in codes), None
        )

    def _driver(self, gpu: Gpu) -> Outcome:
        found = self._context.matches.get(gpu.address)
        if gpu.has_vgpu:
            return Result.PASS, f"{gpu.driver or 'Its driver'} is loaded, as a vGPU manager."
        if self._lacks_vgpu(gpu):
            message = f"It should carry vGPUs, and is on {gpu.driver or 'no driver'} without any."
            return Result.FAIL, f"{message} {_load_manager(gpu)}"
        if gpu.driver:
            return Result.PASS, f"It is bound to {gpu.driver}."
        if (found and found.spec.managed) or self._context.is_cyborgs(gpu.address):
            return Result.PASS, "It needs none: libvirt binds it to vfio-pci for a guest."
        return Result.FAIL, "No driver is bound. Load the vendor's, or bind it to vfio-pci."

    def _lacks_vgpu(self, gpu: Gpu) -> bool:
        seen = self._context.snapshot.card_of(gpu.address)
        named = (s for s in self._context.config.mdev_sections if str(gpu.address) in s.addresses)
        remembered = bool(seen and seen.vgpu) and not is_passthrough_driver(gpu.driver)
        return remembered or any(named) or bool(self._finding(gpu, _VGPU_FINDINGS))

    def _ecc(self, gpu: Gpu) -> Outcome:
        verdict, dcgm = self._context.snapshot.health.gpus[gpu.address], self._host.signals.dcgm
        if verdict.reason in _MEMORY_FAULTS:
            return Result.FAIL, f"{verdict.message} {_SERVICE}"
        if dcgm is None:
            return Result.SKIP, "There is no DCGM to ask: [health] dcgm_url is not set."
        values = dcgm.gpus.get(gpu.address)
        if values is None:
            return Result.SKIP, dcgm.problem or "DCGM does not see it, as when it is on vfio-pci."
        counts = {
            "double-bit": (values.double_bit_errors, self._rules.max_double_bit_errors),
            "single-bit": (values.single_bit_errors, self._rules.max_single_bit_errors),
        }
        known = {name: (n, most) for name, (n, most) in counts.items() if n is not None}
        errors = " and ".join(f"{n} {name}" for name, (n, _) in known.items())
        message = f"DCGM counts {errors} errors."
        if any(count > most for count, most in known.values()):
            return Result.FAIL, f"{message} {_SERVICE}"
        if "double-bit" not in known:
            return Result.SKIP, "DCGM gives no count of double-bit errors for it."
        return Result.PASS, message

    def _mdev_types(self, gpu: Gpu) -> Outcome:
        if finding := self._finding(gpu, _VGPU_FINDINGS):
            return Result.FAIL, f"{finding.message} {finding.remedy}"
        if gpu.mdev_types and self._context.snapshot.backend == CLOUD_HYPERVISOR:
            return Result.FAIL, "Cloud Hypervisor cannot attach its mdevs. Bind it to vfio-pci."
        counts = {n for each in gpu.mdev_parents for n in each.mdev_available.values()}
        if counts == {0} and not (gpu.mdevs or self._context.passed_through(gpu)):
            cause, remedy = capacity.why_none(gpu, gpu.mdev_types[0])
            return Result.FAIL, f"It can create no mdev: {cause}. {remedy}"
        if gpu.mdev_types:
            return Result.PASS, f"It has {counted(len(gpu.mdev_types), 'mdev type')}."
        if finding := self._finding(gpu, _VENDOR_VFIO_FINDINGS):
            return Result.FAIL, f"{finding.message} {finding.remedy}"
        if gpu.has_vgpu:
            return Result.SKIP, "Its vGPUs are vendor VFIO, which has no mdevs."
        if self._lacks_vgpu(gpu):
            return Result.FAIL, f"It has none. {_load_manager(gpu)}"
        return Result.SKIP, "It is not a vGPU card."

    def _numa(self, gpu: Gpu) -> Outcome:
        view, node = self._context.libvirt, gpu.numa_node
        if view is None or not view.cells:
            return Result.SKIP, "libvirt gives no NUMA cells." if view else "libvirt was not read."
        if node is None:
            return Result.SKIP, "The firmware assigns it to no NUMA node."
        cells = [cell.id for cell in view.cells]
        said = (each.numa_node for each in view.pci_devices or () if each.address == gpu.address)
        if (theirs := next(said, None)) not in (None, node):
            message = f"It is on NUMA node {node}, and libvirt has it on {theirs}."
            return Result.FAIL, f"{message} Restart libvirt's node device daemon."
        message = f"It is on NUMA node {node}, and libvirt's cells are {listed(cells, 16)}."
        return _outcome(node in cells, message, _CHECK_NUMA)

    def _numa_layout(self, gpu: Gpu) -> Outcome | None:
        if not (layout := self._expected.numa_nodes):
            return None
        if gpu.address not in layout:
            return Result.FAIL, f"The expected layout has no GPU there. {_RESEAT}"
        found = "no NUMA node" if gpu.numa_node is None else f"NUMA node {gpu.numa_node}"
        message = f"It is on {found}, and should be on {layout[gpu.address]}."
        return _outcome(gpu.numa_node == layout[gpu.address], message, _CHECK_NUMA)

    def _model(self, gpu: Gpu) -> Outcome | None:
        if not (models := self._expected.models):
            return None
        names = {each.lower() for each in (str(gpu.id), gpu.model, f"{gpu.vendor} {gpu.model}")}
        message = f"It is {gpu.vendor} {gpu.model} ({gpu.id}); expected: {listed(models, 8)}."
        return _outcome(any(each.lower() in names for each in models), message, _RESEAT)


def _load_manager(gpu: Gpu) -> str:
    return "Load the vGPU Manager" + (", and enable the card's VFs." if gpu.lacks_vfs else ".")


def _outcome(passed: bool, message: str, remedy: str) -> Outcome:
    return (Result.PASS, message) if passed else (Result.FAIL, f"{message} {remedy}")


def _health(verdict: GpuHealth) -> Outcome:
    if not verdict.present:
        forget = f"If it was removed on purpose, run `node-agent forget {verdict.address}`."
        return Result.FAIL, f"It is gone. Power-cycle the host, or reseat it. {forget}"
    if verdict.health is Health.UNHEALTHY or verdict.reason == FaultReason.NOT_ANSWERING:
        return Result.FAIL, f"{verdict.message} Reset or service the card."
    if verdict.health is Health.UNKNOWN:
        return Result.SKIP, str(verdict.message)
    return Result.PASS, f"It is {verdict.health}. {verdict.message or ''}".rstrip()


def _iommu(gpu: Gpu) -> Outcome:
    if lacking := [each.address for each in gpu.functions if each.iommu_group is None]:
        return Result.FAIL, f"{listed(lacking)} has no IOMMU group. {TURN_IOMMU_ON}"
    return Result.PASS, f"It is in IOMMU group {gpu.physical.iommu_group}."
