"""The [lifecycle] group."""

from node_agent.conf.group import Group, flag, integer, items, seconds
from node_agent.conf.types import Parsed
from node_agent.model.pci import PciAddress

FENCE_SOURCE = "onboarding"


def _numa_node(text: str) -> tuple[PciAddress, int]:
    address, _, node = text.partition("=")
    if not node.strip().isdecimal():
        raise ValueError(f"{text!r} is not of the form 0000:84:00.0=1")
    return PciAddress.parse_typed(address), int(node)


class LifecycleOptions(Group, section="lifecycle"):
    """Whether the service reacts to the operator, and what onboarding expects."""

    enabled: bool = flag(
        "React to the Hypervisor's onboarding, maintenance and termination, and to its Evictions. "
        "The commands and the API work either way.",
        default=True,
    )
    expected_gpu_count: int | None = integer(
        "How many GPUs onboarding must find.", min=0, mutable=True
    )
    expected_models: tuple[str, ...] = items(
        "The models that onboarding accepts, by vendor:product id or as `discover` names them.",
        mutable=True,
    )
    expected_numa_nodes: tuple[tuple[PciAddress, int], ...] = items(
        "The address and NUMA node of every GPU that onboarding must find, such as "
        "0000:17:00.0=0,0000:b1:00.0=1.",
        item_type=Parsed(_numa_node),
        mutable=True,
    )
    preflight_interval: float = seconds(
        "Seconds after which a drain is planned again even if no guest has left. Each plan lists "
        "every Hypervisor in the fleet.",
        default=300,
        max=86400,
        mutable=True,
    )
