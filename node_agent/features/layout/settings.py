"""The [layout] group."""

from node_agent.conf.group import Group, seconds, text

RESTART_FILE = "restart.json"


class LayoutOptions(Group, section="layout"):
    """Which layout the host has, and the vendor's programs that set it."""

    file: str | None = text(
        "The layout file: the agent's own, mig-parted's or vgpu-device-manager's. Setting it "
        "switches layouts on."
    )
    name: str | None = text(
        "The layout to apply. By default, the one that the Hypervisor's label "
        "node-agent.c5c3.io/layout names, or else the only one in the file.",
        mutable=True,
    )
    sriov_manage: str | None = text(
        "NVIDIA's program for VFs. Under a sysroot it is run only if this is set.",
        sample_default="/usr/lib/nvidia/sriov-manage",
    )
    nvidia_smi: str | None = text(
        "NVIDIA's program for MIG and vGPU modes. Under a sysroot it is run only if this is set.",
        sample_default="nvidia-smi",
    )
    timeout: float = seconds(
        "Seconds that one run of a vendor's program may take.", default=120, max=900, mutable=True
    )
    driver_wait: float = seconds(
        "Seconds that `layout apply --boot` waits for a driver that is late.",
        default=60,
        min=0,
        max=240,
    )
