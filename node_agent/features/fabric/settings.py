"""The [fabric] group, and what else is known of the feature while it is switched off."""

from oslo_config import cfg

from node_agent.conf.group import Group, option
from node_agent.conf.types import Seconds
from node_agent.model.errors import BadInput

READY = "GPUFabricReady"
"""The feature's condition."""


class FabricOptions(Group, section="fabric"):
    """How to reach Fabric Manager, and where the module ids come from."""

    enabled: bool = option(
        cfg.BoolOpt,
        default=False,
        help="Manage the NVSwitch partitions of an HGX board in shared NVSwitch mode.",
    )
    fmpm: str | None = option(
        cfg.StrOpt,
        sample_default="fmpm",
        help="Fabric Manager's client program. Under a sysroot it is run only if this is set.",
    )
    address: str | None = option(
        cfg.StrOpt,
        regex=r"^([\w.:-]+)?$",
        help="Fabric Manager's HOST or HOST:PORT, if it is not 127.0.0.1:6666.",
    )
    module_map: str | None = option(
        cfg.StrOpt,
        mutable=True,
        help='A JSON file of module ids by PCI address, such as {"0000:53:00.0": 7}.',
    )
    nvidia_smi_file: str | None = option(
        cfg.StrOpt,
        mutable=True,
        help="Saved output of `nvidia-smi -q -x`, for the module ids. It may be gzipped.",
    )
    table_file: str | None = option(
        cfg.StrOpt,
        mutable=True,
        help="Saved output of `fmpm -l`. It is read only if the state directory is lost while "
        "Fabric Manager waits for its active list.",
    )
    strategy: str = option(
        cfg.StrOpt,
        choices=["first_fit", "best_fit", "topology_aware", "load_balanced"],
        default="best_fit",
        mutable=True,
        help="How to choose among the free partitions of a size.",
    )
    idle_timeout: float = option(
        cfg.Opt,
        type=Seconds(86400 * 365),
        default=300,
        mutable=True,
        help="Seconds after which a partition that the agent activated, and that nobody holds, is "
        "deactivated.",
    )
    interval: float = option(
        cfg.Opt,
        type=Seconds(30),
        default=10,
        mutable=True,
        help="Seconds between the service's questions to Fabric Manager, which waits 60 s for "
        "its active list after a restart.",
    )
    timeout: float = option(
        cfg.Opt,
        type=Seconds(600),
        default=20,
        help="Seconds that one operation of fmpm may take, with its retries.",
    )


def switched_off() -> BadInput:
    remedy = "On an HGX board in shared NVSwitch mode, set [fabric] enabled = true."
    return BadInput("FabricOff", "NVSwitch partitions are switched off", remedy)
