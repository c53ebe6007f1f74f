"""The steps of a plan. Each can be taken again after a crash."""

from dataclasses import dataclass

from node_agent.features.layout.model import GpuInstance, MigProfile, Vgpu
from node_agent.model.gpu import Gpu, Mdev
from node_agent.policy.catalogue import NVIDIA


@dataclass(frozen=True, slots=True)
class RemoveVgpu:
    """Removes an mdev, or clears a function's type."""

    vgpu: Vgpu


@dataclass(frozen=True, slots=True)
class Undefine:
    """Deletes a definition that could no longer start, which would stop nova-compute."""

    mdev: Mdev


@dataclass(frozen=True, slots=True)
class DestroyInstance:
    """Destroys a MIG instance with its compute instances."""

    instance: GpuInstance


@dataclass(frozen=True, slots=True)
class DisableVfs:
    """Turns all VFs off."""


@dataclass(frozen=True, slots=True)
class BindVfio:
    """Moves the card's IOMMU group to VFIO."""


@dataclass(frozen=True, slots=True)
class BindHost:
    """Moves the card to its vendor's driver."""

    driver: str


@dataclass(frozen=True, slots=True)
class SetMig:
    """Turns MIG mode on or off, with a reset where the card needs one."""

    on: bool


@dataclass(frozen=True, slots=True)
class EnableVfs:
    """Turns VFs on. On NVIDIA's cards it also waits for their vGPU types."""

    count: int


@dataclass(frozen=True, slots=True)
class CreateInstance:
    """Creates a MIG instance at a memory slice."""

    profile: MigProfile
    start: int
    with_compute: bool


@dataclass(frozen=True, slots=True)
class SetCompute:
    """Replaces a MIG instance's compute instances by ones of these slices."""

    instance: GpuInstance
    slices: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class SetMixing:
    """Turns heterogeneous mode on or off."""

    on: bool


@dataclass(frozen=True, slots=True)
class CreateVgpu:
    """Creates an mdev, or sets a function's type."""

    vgpu: Vgpu
    label: str


@dataclass(frozen=True, slots=True)
class CreateLater:
    """Stands for what can be planned only once the steps before it have been taken."""

    what: str


Step = (
    RemoveVgpu
    | Undefine
    | DestroyInstance
    | DisableVfs
    | BindVfio
    | BindHost
    | SetMig
    | EnableVfs
    | CreateInstance
    | SetCompute
    | SetMixing
    | CreateVgpu
    | CreateLater
)

UNDOING = (RemoveVgpu, Undefine, DestroyInstance, DisableVfs, SetCompute)
"""The steps that take away something that the card has."""
BESIDE_GUESTS = (RemoveVgpu, Undefine, CreateInstance, CreateVgpu, CreateLater)
"""The steps that leave the card's other vGPUs running."""


def unbinds(step: Step, gpu: Gpu) -> bool:
    """Whether the step takes the card, or its VFs, from a driver. sriov-manage always does."""
    if isinstance(step, EnableVfs):
        return gpu.id.vendor == NVIDIA
    return isinstance(step, BindHost | DisableVfs)


def describe(step: Step) -> tuple[str, str]:  # noqa: C901 (one case for each kind of step)
    """Return the action, and the detail that follows the card's address."""
    match step:
        case RemoveVgpu(vgpu):
            return "remove vGPU", _place(vgpu, vgpu.type or "?")
        case Undefine(mdev):
            return "undefine mdev", f"{mdev.uuid} on {mdev.parent}"
        case DestroyInstance(instance):
            return "destroy MIG instance", f"{instance.profile} at slice {instance.start}"
        case DisableVfs():
            return "disable VFs", ""
        case BindVfio():
            return "bind", "to VFIO"
        case BindHost(driver):
            return "bind", f"to {driver}"
        case SetMig(on):
            return "set MIG mode", "on" if on else "off"
        case EnableVfs(count):
            return "enable VFs", str(count)
        case CreateInstance(profile, start):
            return "create MIG instance", f"{profile.name} at slice {start}"
        case SetCompute(instance, slices):
            sizes = "+".join(f"{size}c" for size in slices)
            return "set compute instances", f"{sizes} at slice {instance.start}"
        case SetMixing(on):
            return "set heterogeneous mode", "on" if on else "off"
        case CreateVgpu(vgpu, label):
            return "create vGPU", _place(vgpu, label)
        case CreateLater(what):
            return "create", what


def _place(vgpu: Vgpu, name: str) -> str:
    return f"{name} on {vgpu.function}" + (f" as {vgpu.uuid}" if vgpu.uuid else "")
