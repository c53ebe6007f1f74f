"""The `openstack` commands for a shared, a dedicated and a multi-GPU flavor."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from node_agent.features.generate.policy.plan import MdevCard, PciCard, Plan
from node_agent.model.nova import TYPE_VF
from node_agent.model.snapshot import VGPU
from node_agent.model.text import slug
from node_agent.policy.traits import PASSTHROUGH_CAPABLE, UNHEALTHY, VGPU_CAPABLE

_SHARED, _DEDICATED, _MULTI = (4, 8192), (16, 65536), (32, 131072)


@dataclass(frozen=True, slots=True)
class Flavor:
    """A Nova flavor, with its extra specs in `properties`."""

    name: str
    label: str
    vcpus: int
    ram: int
    properties: dict[str, str]


def flavors(plan: Plan) -> list[Flavor]:
    found = [_vgpu(card, plan.mixed) for card in plan.mdev_cards]
    for alias in dict.fromkeys(card.alias for card in plan.pci_cards):
        found += _pci([card for card in plan.pci_cards if card.alias == alias])
    return list({flavor.name: flavor for flavor in found}.values())


def _vgpu(card: MdevCard, mixed: bool) -> Flavor:
    """Return the flavor for one vGPU.

    The root provider has every model's trait, so on a mixed host only a numbered group picks the
    card. The unnumbered traits stay, since they are all that Cortex reads.
    """
    group = "1" if mixed else ""
    properties = {
        f"resources{group}:{card.resource_class}": "1",
        f"trait:{VGPU_CAPABLE}": "required",
        f"trait:{card.model_trait}": "required",
        f"trait{group}:{card.model_trait}": "required",
        f"trait{group}:{UNHEALTHY}": "forbidden",
    }
    # Flavors are cloud-wide. If two forms shared a name, their properties would ask for two vGPUs.
    form = "" if card.resource_class == VGPU else "class"
    name = f"gpu.small.{slug(card.gpu.model, card.type, form, 'mixed' if mixed else '')}"
    return Flavor(name, f"One {card.label}", *_SHARED, properties)


def _pci(cards: list[PciCard]) -> Iterator[Flavor]:
    card = cards[0]
    traits = {f"trait:{card.model_trait}": "required"}
    if card.vgpu_type:
        traits |= {f"trait:{VGPU_CAPABLE}": "required", f"trait:{UNHEALTHY}": "forbidden"}
    elif card.device_type != TYPE_VF:
        traits[f"trait:{PASSTHROUGH_CAPABLE}"] = "required"

    def flavor(kind: str, label: str, size: tuple[int, int], count: int) -> Flavor:
        properties = {"pci_passthrough:alias": f"{card.alias}:{count}", **traits}
        if count > 1:
            properties["group_policy"] = "none"
        return Flavor(f"gpu.{kind}.{card.alias}", label, *size, properties)

    if card.device_type == TYPE_VF:
        label = f"One {card.label}" if card.vgpu_type else f"One VF of an {card.label}"
        yield flavor("small", label, _SHARED, 1)
        return
    if card.gpus_per_guest and card.resource_class:
        size = (_DEDICATED[0] * card.gpus_per_guest, _DEDICATED[1] * card.gpus_per_guest)
        yield flavor("partition", card.label, size, card.gpus_per_guest)
        return
    yield flavor("dedicated", f"One whole {card.label}", _DEDICATED, 1)
    if len(cards) > 1 and not card.gpus_per_guest:
        yield flavor("multi", f"Two whole {card.label}", _MULTI, 2)


def render(plan: Plan) -> str:
    wanted = flavors(plan)
    keys = (key for flavor in wanted for key in flavor.properties if key.startswith("trait"))
    lines = ["# Placement refuses a flavor's trait, even a forbidden one, until that trait exists."]
    lines += (
        shlex.join(("openstack", "--os-placement-api-version", "1.6", "trait", "create", trait))
        for trait in sorted({key.partition(":")[2] for key in keys})
    )
    for flavor in wanted:
        size = ("--vcpus", str(flavor.vcpus), "--ram", str(flavor.ram), "--disk", "0")
        settings = [shlex.join(("--property", f"{k}={v}")) for k, v in flavor.properties.items()]
        lines += (
            f"\n# {flavor.label}.",
            shlex.join(("openstack", "flavor", "create", flavor.name, *size)),
            " \\\n    ".join((shlex.join(("openstack", "flavor", "set", flavor.name)), *settings)),
        )
    return "\n".join(lines) + "\n"
