"""The [lifecycle] group."""

from oslo_config import cfg

from node_agent.conf.group import Group, option
from node_agent.conf.types import Parsed, Seconds
from node_agent.model.pci import PciAddress


def _placed(text: str) -> tuple[PciAddress, int]:
    address, _, node = text.partition("=")
    if not node.strip().isdecimal():
        raise ValueError(f"{text!r} is not of the form 0000:84:00.0=1")
    return PciAddress.parse_typed(address), int(node)


class LifecycleOptions(Group, section="lifecycle"):
    """Whether the service answers the operator, and what onboarding expects."""

    enabled: bool = option(
        cfg.BoolOpt,
        default=True,
        help="Answer the Hypervisor's onboarding, maintenance and termination, and its "
        "Evictions. The commands and the API work either way.",
    )
    expected_gpu_count: int | None = option(
        cfg.IntOpt, min=0, mutable=True, help="How many GPUs onboarding must find."
    )
    expected_models: tuple[str, ...] = option(
        cfg.ListOpt,
        default=[],
        mutable=True,
        help="What each of them must be, by vendor:product id or as `discover` names it.",
    )
    expected_numa_nodes: tuple[tuple[PciAddress, int], ...] = option(
        cfg.ListOpt,
        item_type=Parsed(_placed),
        default=[],
        mutable=True,
        help="Where all of them must be, such as 0000:17:00.0=0,0000:b1:00.0=1.",
    )
    preflight_interval: float = option(
        cfg.Opt,
        type=Seconds(86400),
        default=300,
        mutable=True,
        help="Seconds after which a drain is planned again although no guest has left. Each "
        "plan lists the whole fleet.",
    )
