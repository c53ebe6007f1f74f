"""The [lifecycle] group."""

from oslo_config import cfg, types

from node_agent.conf.types import Seconds
from node_agent.model.pci import PciAddress

GROUP = "lifecycle"


class _Placed(types.String):
    def __call__(self, value: object) -> str:
        address, _, node = str(value).partition("=")
        if not node.strip().isdecimal():
            raise ValueError(f"{value!r} is not of the form 0000:84:00.0=1")
        return f"{PciAddress.parse_typed(address)}={int(node)}"


OPTIONS = [
    cfg.BoolOpt(
        "enabled",
        default=True,
        help="Answer the Hypervisor's onboarding, maintenance and termination, and its "
        "Evictions. The commands and the API work either way.",
    ),
    cfg.IntOpt(
        "expected_gpu_count", min=0, mutable=True, help="How many GPUs onboarding must find."
    ),
    cfg.ListOpt(
        "expected_models",
        default=[],
        mutable=True,
        help="What each of them must be, by vendor:product id or as `discover` names it.",
    ),
    cfg.ListOpt(
        "expected_numa_nodes",
        item_type=_Placed(),
        default=[],
        mutable=True,
        help="Where all of them must be, such as 0000:17:00.0=0,0000:b1:00.0=1.",
    ),
    cfg.Opt(
        "preflight_interval",
        type=Seconds(86400),
        default=300,
        mutable=True,
        help="Seconds after which a drain is planned again although no guest has left. Each "
        "plan lists the whole fleet.",
    ),
    cfg.Opt(
        "device_timeout",
        type=Seconds(600),
        default=20,
        mutable=True,
        help="Seconds to wait for the kernel to create or remove one vGPU, or to unbind a driver.",
    ),
]


def numa_nodes(conf: cfg.ConfigOpts) -> dict[PciAddress, int]:
    pairs = (entry.split("=") for entry in conf.lifecycle.expected_numa_nodes)
    return {PciAddress.parse(address): int(node) for address, node in pairs}
