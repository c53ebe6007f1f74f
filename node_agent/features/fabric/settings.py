"""The [fabric] group."""

from oslo_config import cfg

from node_agent.conf.types import Seconds
from node_agent.features.fabric.model import Strategy
from node_agent.model.errors import BadInput

GROUP = "fabric"
OPTIONS = [
    cfg.BoolOpt(
        "enabled",
        default=False,
        help="Manage the NVSwitch partitions of an HGX board in shared NVSwitch mode.",
    ),
    cfg.StrOpt(
        "fmpm",
        sample_default="fmpm",
        help="Fabric Manager's client program. Under a sysroot it is run only if this is set.",
    ),
    cfg.StrOpt(
        "address",
        regex=r"^([\w.:-]+)?$",
        help="Fabric Manager's HOST or HOST:PORT, if it is not 127.0.0.1:6666.",
    ),
    cfg.StrOpt(
        "module_map",
        mutable=True,
        help='A JSON file of module ids by PCI address, such as {"0000:53:00.0": 7}.',
    ),
    cfg.StrOpt(
        "nvidia_smi_file",
        mutable=True,
        help="Saved output of `nvidia-smi -q -x`, for the module ids. It may be gzipped.",
    ),
    cfg.StrOpt(
        "table_file",
        mutable=True,
        help="Saved output of `fmpm -l`. It is read only if the state directory is lost while "
        "Fabric Manager waits for its active list.",
    ),
    cfg.StrOpt(
        "strategy",
        choices=[each.value for each in Strategy],
        default=Strategy.BEST_FIT.value,
        mutable=True,
        help="How to choose among the free partitions of a size.",
    ),
    cfg.Opt(
        "idle_timeout",
        type=Seconds(86400 * 365),
        default=300,
        mutable=True,
        help="Seconds after which a partition that the agent activated, and that nobody holds, is "
        "deactivated.",
    ),
    cfg.Opt(
        "interval",
        type=Seconds(30),
        default=10,
        mutable=True,
        help="Seconds between the service's questions to Fabric Manager, which waits 60 s for "
        "its active list after a restart.",
    ),
    cfg.Opt(
        "timeout",
        type=Seconds(600),
        default=20,
        help="Seconds that one operation of fmpm may take, with its retries.",
    ),
]


def switched_off() -> BadInput:
    remedy = "On an HGX board in shared NVSwitch mode, set [fabric] enabled = true."
    return BadInput("FabricOff", "NVSwitch partitions are switched off", remedy)
