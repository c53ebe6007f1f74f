"""All that the plugins offer, and KubeVirt's configuration for it."""

from collections.abc import Iterable

from node_agent.features.fabric.model import FabricView
from node_agent.features.fabric.policy import facts
from node_agent.features.kubelet.model import FABRIC, TOPOLOGY, VFIO, KubeletRules, Resource, Unit
from node_agent.features.kubelet.policy import fabric, topology, vfio
from node_agent.features.kubelet.policy.units import UnitChecker
from node_agent.model.plain_json import Json
from node_agent.model.snapshot import Snapshot


def resources(
    snapshot: Snapshot, rules: KubeletRules, view: FabricView | None
) -> dict[str, Resource]:
    claims = view.claims.values() if view else ()
    joined = {
        m for claim in claims if claim.blocks and len(claim.modules) > 1 for m in claim.modules
    }
    checker = UnitChecker(snapshot, view.board.gpus(joined) if view else ())
    by_plugin = {VFIO: vfio.units(checker, rules), TOPOLOGY: topology.units(checker)}
    if view and FABRIC in rules.plugins:
        by_plugin[FABRIC] = fabric.units(checker, rules, view, facts.of(snapshot))
    found: dict[str, Resource] = {}
    for plugin, units in by_plugin.items():
        by_name: dict[str, dict[str, Unit]] = {}
        for name, unit in units:
            by_name.setdefault(name, {})[unit.id] = unit
        for name in sorted(by_name):
            found.setdefault(name, Resource(name, plugin, by_name[name]))
    return found


def kubevirt_configuration(offered: Iterable[Resource]) -> Json:
    """Return KubeVirt's configuration, without multi-GPU units: it takes one address from each."""
    kinds = dict.fromkeys(
        (unit.is_mdev, unit.selector, resource.name)
        for resource in offered
        for unit in resource.units.values()
        if len(unit.addresses) == 1
    )

    def entries(mdevs: bool, field: str) -> list[Json]:
        return [
            {
                field: selector if mdevs else selector.upper(),
                "resourceName": name,
                "externalResourceProvider": True,
            }
            for is_mdev, selector, name in kinds
            if is_mdev == mdevs
        ]

    return {
        # Otherwise virt-handler deletes every mdev of a type that it was not told about.
        "mediatedDevicesConfiguration": {"enabled": False},
        "permittedHostDevices": {
            "pciHostDevices": entries(False, "pciVendorSelector"),
            "mediatedDevices": entries(True, "mdevNameSelector"),
        },
    }
