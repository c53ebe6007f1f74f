"""What the plugins owe the pods that had devices before a reboot.

A starting kubelet rejects such a pod for good, unless each of its devices is offered as Healthy.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from node_agent.features.kubelet.model import KubeletRules, PodDevices, Resource, Unit

_NOT_READ = "the host has not been read yet"
_TOPOLOGY_AND_FABRIC = "nvidia.com/gpu-"


def only_held(offered: Mapping[str, Resource], pods: Iterable[PodDevices]) -> dict[str, Resource]:
    """Return the resources with every unit Unhealthy that no pod has."""
    held = {(each.resource, device) for each in pods for device in each.ids}

    def withheld(name: str, unit: Unit) -> Unit:
        if (name, unit.id) in held:
            return unit
        return replace(unit, problem=unit.problem or _NOT_READ)

    return {
        name: replace(each, units={key: withheld(name, u) for key, u in each.units.items()})
        for name, each in offered.items()
    }


def lacking(
    offered: Mapping[str, Resource], pods: Iterable[PodDevices], rules: KubeletRules
) -> Iterator[str]:
    """Yield a description of each device of the agent's that a pod has, unless it is Healthy."""
    prefixes = (f"{rules.prefix}/", _TOPOLOGY_AND_FABRIC)
    for each in pods:
        if each.resource.startswith(prefixes) or each.resource in rules.names.values():
            units = offered[each.resource].units if each.resource in offered else {}
            for device in each.ids:
                if device not in units or units[device].problem:
                    yield f"{device} of the pod {each.pod}"
