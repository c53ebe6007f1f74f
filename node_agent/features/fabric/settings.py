"""The [fabric] group, and the names that are needed even while the feature is disabled."""

from node_agent.conf.group import Group, flag, seconds, text
from node_agent.model.errors import BadInput

READY = "GPUFabricReady"
"""The type of the feature's condition on the Hypervisor."""


class FabricOptions(Group, section="fabric"):
    """How to reach Fabric Manager, and where the module ids come from."""

    enabled: bool = flag(
        "Manage the NVSwitch partitions of an HGX board in shared NVSwitch mode.", default=False
    )
    fmpm: str | None = text(
        "Fabric Manager's client program. Under a sysroot it is run only if this is set.",
        sample_default="fmpm",
    )
    address: str | None = text(
        "Fabric Manager's HOST or HOST:PORT, if it is not 127.0.0.1:6666.", regex=r"^([\w.:-]+)?$"
    )
    module_map: str | None = text(
        'A JSON file of module ids by PCI address, such as {"0000:53:00.0": 7}.', mutable=True
    )
    nvidia_smi_file: str | None = text(
        "Saved output of `nvidia-smi -q -x`, for the module ids. It may be gzipped.", mutable=True
    )
    table_file: str | None = text(
        "Saved output of `fmpm -l`. It is read only if the state directory is lost while Fabric "
        "Manager waits for the list of active partitions.",
        mutable=True,
    )
    strategy: str = text(
        "How to choose among the free partitions of a size.",
        default="best_fit",
        choices=["first_fit", "best_fit", "topology_aware", "load_balanced"],
        mutable=True,
    )
    idle_timeout: float = seconds(
        "Seconds after which the agent deactivates an unused partition that it activated.",
        default=300,
        max=86400 * 365,
        mutable=True,
    )
    interval: float = seconds(
        "Seconds between polls of Fabric Manager. After a restart, Fabric Manager waits only 60 s "
        "for the list of active partitions.",
        default=10,
        max=30,
        mutable=True,
    )
    timeout: float = seconds(
        "Timeout of one fmpm operation, including its retries, in seconds.", default=20, max=600
    )


def switched_off() -> BadInput:
    remedy = "On an HGX board in shared NVSwitch mode, set [fabric] enabled = true."
    return BadInput("FabricOff", "NVSwitch partitions are switched off", remedy)
