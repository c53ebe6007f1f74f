"""Takes a plan's steps on the machine. Whoever calls this plans again to see what they did."""

import time
from collections.abc import Callable, Sequence

from node_agent.agent import binding
from node_agent.agent.agent import Agent
from node_agent.control.drivers import Drivers
from node_agent.control.mdevs import Mdevs
from node_agent.control.programs import Output
from node_agent.control.sysfs import PCI_DEVICES
from node_agent.features.layout.model import GpuInstance, Vgpu, vgpus_on
from node_agent.features.layout.nvidia_smi import NOT_FOUND, NvidiaSmi
from node_agent.features.layout.policy import mig, steps
from node_agent.features.layout.policy.steps import Step
from node_agent.features.layout.programs import NVIDIA_SMI, SRIOV_MANAGE, Programs
from node_agent.model.errors import Refused
from node_agent.model.gpu import Gpu, Mdev
from node_agent.model.reasons import Reason
from node_agent.model.text import counted
from node_agent.policy.catalogue import NVIDIA

LAG_SECONDS = 15.0
"""The files for vGPUs can appear this long after their VFs."""

_BUSY_ATTEMPTS = 6
_BUSY_PAUSE = 0.5
_SETTLING_SECONDS = 2.0
_BAD_ARGUMENT = 2


class Actions:
    """The steps for one card, as it was when they were planned."""

    def __init__(self, agent: Agent, programs: Programs, gpu: Gpu) -> None:
        self._agent = agent
        self._programs = programs
        self._gpu = gpu
        self._machine = agent.machine
        self._address = gpu.address
        self._mdevs = Mdevs(self._machine)
        self._lag = min(LAG_SECONDS, self._machine.timeout)
        self.last_output: Output | None = None

    def check(self, plan: Sequence[Step]) -> None:
        """Raise for a missing right or program, so that it leaves nothing half changed."""
        self._machine.check_writable(
            f"{PCI_DEVICES}/{self._address}/driver_override", "layout.conf"
        )
        changes_vfs = any(isinstance(step, steps.EnableVfs | steps.DisableVfs) for step in plan)
        if changes_vfs and self._gpu.id.vendor == NVIDIA:
            self._programs.require(SRIOV_MANAGE)
        if steps.BindVfio() in plan:
            Drivers(self._machine).load("vfio_pci")

    def take(self, batch: Sequence[Step]) -> None:
        """Take steps of one kind."""
        for step in batch:
            self._take(step)
        made = {step.vgpu for step in batch if isinstance(step, steps.CreateVgpu)}
        gone = {step.vgpu for step in batch if isinstance(step, steps.RemoveVgpu)}

        def shows_them(gpu: Gpu) -> bool:
            present = set(vgpus_on(gpu))
            return made <= present and gone.isdisjoint(present)

        # The kernel acts before a write returns, so one reading mostly does for the whole batch.
        if made or gone:
            self._wait(shows_them)

    def _take(self, step: Step) -> None:
        match step:
            case steps.RemoveVgpu(Vgpu(function, kind, uuid)) if function and uuid:
                self._mdevs.stop(Mdev(uuid, kind, function))
            case steps.RemoveVgpu(Vgpu(function)) if function:
                self._mdevs.clear_vgpu_type(function)
            case steps.CreateVgpu(Vgpu(function, kind, uuid)) if function and uuid:
                self._create_mdev(Mdev(uuid, kind, function))
            case steps.CreateVgpu(Vgpu(function, kind)) if function and kind:
                self._mdevs.set_vgpu_type(function, int(kind))
            case steps.Undefine(mdev):
                self._mdevs.undefine(mdev)
            case _:
                self._change_card(step)

    def _change_card(self, step: Step) -> None:
        match step:
            case steps.BindVfio():
                binding.move_to_vfio(self._agent, self._gpu)
            case steps.BindHost(driver):
                binding.move_to_host(self._agent, self._gpu, driver)
                self._wait(lambda gpu: gpu.has_vgpu or bool(gpu.total_vfs))
            case steps.DisableVfs():
                self._set_vfs(0)
            case steps.EnableVfs(count):
                self._set_vfs(count)
            case steps.SetMig(on):
                self._set_mig(on)
            case steps.SetMixing(on):
                self._smi("vgpu", "-shm", int(on), "-i", self._address)
            case steps.DestroyInstance(instance):
                self._mig("-dci", "-gi", instance.id, allowed=NOT_FOUND)
                self._mig("-dgi", "-gi", instance.id)
            case steps.CreateInstance():
                self._create_instance(step)
            case steps.SetCompute(instance, slices):
                self._set_compute(instance, slices)

    def _create_mdev(self, mdev: Mdev) -> None:
        if self._mdevs.exists(mdev):  # udev starts a defined one as soon as its parent appears.
            return
        if mdev.parent == self._address:  # It has one `create` file for all, so each is awaited.
            self._mdevs.create(mdev)
        else:
            self._mdevs.ask_for(mdev)

    def _set_vfs(self, count: int) -> None:
        is_nvidia = self._gpu.id.vendor == NVIDIA
        if is_nvidia:
            self._sriov_manage("-e" if count else "-d")
        else:
            self._machine.write_in_subprocess(
                f"{PCI_DEVICES}/{self._address}/sriov_numvfs", str(count)
            )

        def has_them(gpu: Gpu) -> bool:
            # sriov-manage enables as many as the driver has, which the firmware may have capped.
            return bool(gpu.vfs) if is_nvidia and count else len(gpu.vfs) == count

        if not self._wait(has_them):
            output = f" {self.last_output}." if self.last_output else ""
            cause = f"It does not have {counted(count, 'VF')} afterwards.{output}"
            raise Refused("VfsNotSet", cause, "See the kernel log.")
        if is_nvidia and count and not self._wait(_all_vfs_have_types, self._lag):
            remedy = "Check that nvidia-vgpud and nvidia-vgpu-mgr ran first. It may need a reboot."
            raise Refused("NoVgpuTypes", "Its VFs show no vGPU types", remedy)

    def _sriov_manage(self, flag: str) -> None:
        for attempts_left in reversed(range(_BUSY_ATTEMPTS)):
            self.last_output = self._programs.run(SRIOV_MANAGE, flag, self._address, alone=True)
            if "unbindLock" not in self.last_output.text:
                return
            if attempts_left:
                time.sleep(_BUSY_PAUSE)
        remedy = "Stop what has the card open, such as DCGM and its exporter."
        raise Refused(Reason.GPUS_OPEN, str(self.last_output), remedy)

    def _set_mig(self, on: bool) -> None:
        # The status says nothing: it is 0 for a pending change, and may not be for a repeated one.
        arguments = ("-i", self._address, "-mig", int(on))
        self.last_output = self._programs.run(NVIDIA_SMI, *arguments, alone=True)
        state = NvidiaSmi(self._programs, self._gpu).mig
        if state is None or state.enabled is on or state.pending is not on:
            return
        reset = self._programs.run(NVIDIA_SMI, "-r", "-i", self._address, alone=True)
        state = NvidiaSmi(self._programs, self._gpu).mig
        if state and state.enabled is not on:
            cause = f"Its new MIG mode is pending until it is reset. {reset}"
            raise Refused("MigPending", cause, "Stop what has the card open, or reboot.")

    def _create_instance(self, step: steps.CreateInstance) -> None:
        compute = ["-C"] if step.with_compute else []
        placed = self._mig(
            "-cgi", f"{step.profile.id}:{step.start}", *compute, allowed=_BAD_ARGUMENT
        )
        if placed.status:  # An older driver takes no start, and places the largest well by itself.
            self._mig("-cgi", step.profile.id, *compute)

    def _set_compute(self, instance: GpuInstance, slices: Sequence[int]) -> None:
        self._mig("-dci", "-gi", instance.id, allowed=NOT_FOUND)
        whole = mig.slices_of(instance.profile)
        names = [f"{size}c.{instance.profile}" for size in reversed(slices) if size != whole]
        profiles = [",".join(names)] if names else []
        self._mig("-gi", instance.id, "-cci", *profiles)

    def _mig(self, *arguments: object, allowed: int = 0) -> Output:
        return self._smi("mig", "-i", self._address, *arguments, allowed=allowed)

    def _smi(self, *arguments: object, allowed: int = 0) -> Output:
        answer = self._programs.run(NVIDIA_SMI, *arguments)
        self.last_output = answer
        if answer.status not in (0, allowed):
            raise Refused("ProgramFailed", str(answer), "")
        return answer

    def _wait(self, condition: Callable[[Gpu], bool], seconds: float = _SETTLING_SECONDS) -> bool:
        read = self._agent.sources.read_card
        return self._machine.wait_until(lambda: condition(read(self._gpu)), seconds)


def _all_vfs_have_types(gpu: Gpu) -> bool:
    return gpu.complete and all(vf.mdev_available or vf.vendor_vfio for vf in gpu.vfs)
