"""The `openstack` commands for the shared, the dedicated and the multi-GPU flavors."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from node_agent.model.gpu import Gpu
from node_agent.model.nova import TYPE_VF
from node_agent.model.snapshot import VGPU
from node_agent.model.text import slug
from node_agent.model.virt import CLOUD_HYPERVISOR
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.nova.matching import MANAGED_BY_NOVA, default_class
from node_agent.policy.nova.plan import MdevCard, PciCard, Plan, class_of_mdev_type
from node_agent.policy.traits import PASSTHROUGH_CAPABLE, UNHEALTHY, VGPU_CAPABLE

_SHARED, _DEDICATED = (4, 8192), (16, 65536)
_GUESTS_SHARE = 7 / 8
_ALIAS = "pci_passthrough:alias"


@dataclass(frozen=True, slots=True)
class Options:
    """The command-line flags that shape the flavors."""

    sizes: tuple[int, ...] | None
    disk: int
    cobaltcore: bool
    vcpus: int | None = None
    ram: int | None = None
    """With `vcpus`, what a flavor gets for each of its devices, in place of the usual sizes."""


@dataclass(frozen=True, slots=True)
class Flavor:
    """A Nova flavor, with its extra specs in `properties`."""

    name: str
    label: str
    vcpus: int
    ram: int
    properties: dict[str, str]
    disk: int = 0


def flavors(plan: Plan, options: Options) -> list[Flavor]:
    """Return the flavors. A size that cannot be had adds a warning to the plan."""
    found = [(_vgpu(card), 1) for card in plan.mdev_cards]
    for alias in dict.fromkeys(card.alias for card in plan.pci_cards):
        found += _pci([card for card in plan.pci_cards if card.alias == alias], plan, options)
    if options.sizes and not any(card.device_type != TYPE_VF for card in plan.pci_cards):
        plan.warnings.append("--sizes counts whole cards, and none is passed through.")
    if options.cobaltcore and plan.backend is None:
        plan.warnings.append("libvirt has not been read, so the flavors ask for QEMU.")
    found = [(_resized(flavor, options), nodes) for flavor, nodes in found]
    done = (
        replace(_for_cobaltcore(f, n, plan) if options.cobaltcore else f, disk=options.disk)
        for f, n in found
    )
    by_name: dict[str, Flavor] = {}
    for flavor in done:
        first = by_name.setdefault(flavor.name, flavor)
        if (_ALIAS in first.properties) != (_ALIAS in flavor.properties):
            warning = f"{flavor.name} asks for an mdev, and so misses the hosts with vendor VFIO."
            plan.warnings += [warning] * (warning not in plan.warnings)
    return list(by_name.values())


def _resized(flavor: Flavor, options: Options) -> Flavor:
    devices = int(flavor.properties.get(_ALIAS, ":1").rpartition(":")[2])
    vcpus = devices * options.vcpus if options.vcpus else flavor.vcpus
    ram = devices * options.ram if options.ram else flavor.ram
    return replace(flavor, vcpus=vcpus, ram=ram)


def _for_cobaltcore(flavor: Flavor, nodes: int, plan: Plan) -> Flavor:
    """kvm-node-agent fails on a guest that is not pinned, and Cortex refuses one of no type."""
    added = {
        "hw:cpu_policy": "dedicated",
        "hw:numa_nodes": str(nodes),
        "capabilities:hypervisor_type": "CH" if plan.backend == CLOUD_HYPERVISOR else "QEMU",
    }
    if "group_policy" in flavor.properties:  # Else two free cards on two nodes could not be sold.
        added["hw:pci_numa_affinity_policy"] = "preferred"
    # Nova gives each of the guest's nodes an equal share.
    vcpus, ram = (each - each % nodes for each in (flavor.vcpus, flavor.ram))
    return replace(flavor, vcpus=vcpus, ram=ram, properties=flavor.properties | added)


def _type_name(gpu: Gpu, label: str) -> str:
    """Return the model and the type as tenants know it: l40s-12q for NVIDIA L40S-12Q."""
    name = slug(label.rpartition(" ")[2] if gpu.id.vendor == NVIDIA else label)
    return slug(gpu.model, name.removeprefix(slug(gpu.model.partition(" ")[0]) + "-"))


def _vgpu(card: MdevCard) -> Flavor:
    """Return the flavor for one vGPU. It is the same on every host, whatever else that has.

    The root provider has every model's trait, so only a numbered group picks the card. The
    unnumbered traits stay, since they are all that Cortex reads.
    """
    properties = {
        f"resources1:{class_of_mdev_type(card.type)}": "1",
        f"trait:{VGPU_CAPABLE}": "required",
        f"trait:{card.model_trait}": "required",
        f"trait1:{card.model_trait}": "required",
        f"trait1:{UNHEALTHY}": "forbidden",
        # Under vendor VFIO the type has the same class, and this flavor would get no device there.
        f"trait1:{MANAGED_BY_NOVA}": "forbidden",
    }
    name = f"gpu.small.{_type_name(card.gpu, card.label)}"
    return Flavor(name, f"One {card.label}", *_SHARED, properties)


def _pci(cards: list[PciCard], plan: Plan, options: Options) -> Iterator[tuple[Flavor, int]]:
    """Yield each flavor with the number of NUMA nodes that its devices span."""
    card = cards[0]
    traits = {f"trait:{card.model_trait}": "required"}
    if card.vgpu_type:
        traits |= {f"trait:{VGPU_CAPABLE}": "required", f"trait:{UNHEALTHY}": "forbidden"}
    elif card.device_type != TYPE_VF:
        traits[f"trait:{PASSTHROUGH_CAPABLE}"] = "required"

    def flavor(name: str, label: str, size: tuple[int, int], count: int) -> tuple[Flavor, int]:
        properties = {_ALIAS: f"{card.alias}:{count}", **traits}
        if count > 1:
            properties["group_policy"] = "none"
        on_nodes = sorted(Counter(each.gpu.numa_node for each in cards).values(), reverse=True)
        nodes = 1 + sum(held < count for held in accumulate(on_nodes[:-1]))
        return Flavor(f"gpu.{name}", label, *size, properties), nodes

    if card.vgpu_type:
        name = _type_name(card.gpu, card.label)
        yield flavor(f"small.{name}", f"One {card.label}", _SHARED, 1)
    elif card.device_type == TYPE_VF:
        yield flavor(f"small.{card.name}", f"One VF of an {card.label}", _SHARED, 1)
    elif card.gpus_per_guest and card.resource_class:
        count = card.gpus_per_guest
        yield flavor(f"partition.{card.name}", card.label, _size(count, plan), count)
    else:
        yield flavor(f"dedicated.{card.name}", f"One whole {card.label}", _DEDICATED, 1)
        for count in (each for each in options.sizes or (2,) if each > 1):
            if count <= len(cards) and not card.gpus_per_guest:
                name, many = (card.name, "Two") if count == 2 else (f"{card.name}-x{count}", count)
                yield flavor(
                    f"multi.{name}", f"{many} whole {card.label}", _size(count, plan), count
                )
            elif options.sizes:
                why = "use --partitions" if card.gpus_per_guest else f"the host offers {len(cards)}"
                plan.warnings.append(f"No flavor has {count} {card.label}: {why}.")


def _size(count: int, plan: Plan) -> tuple[int, int]:
    """Return the vCPUs and MiB for this many cards. A large flavor is cut to fit the host."""
    vcpus, ram = (count * each for each in _DEDICATED)
    cpus = int(_GUESTS_SHARE * sum(cell.cpus for cell in plan.cells))
    memory = int(_GUESTS_SHARE * sum(cell.memory_mib or 0 for cell in plan.cells))
    if count <= 2 or cpus < count or memory < 1024 * count:
        return vcpus, ram
    return min(vcpus, cpus - cpus % count), min(ram, memory - memory % (1024 * count))


def render(wanted: list[Flavor], plan: Plan) -> str:
    """Return a shell script. A second run of it changes nothing."""
    keys = [key.partition(":") for flavor in wanted for key in flavor.properties]
    traits = {name for kind, _, name in keys if kind.startswith("trait")}
    classes = {name for kind, _, name in keys if kind.startswith("resources")}
    classes |= {card.resource_class or default_class(card.id) for card in plan.pci_cards}
    lines = ["# Placement refuses a request for a trait or a class until that exists."]
    lines += (_placement("trait", "create", name) for name in sorted(traits - {MANAGED_BY_NOVA}))
    lines += (_placement("resource", "class", "set", name) for name in sorted(classes))
    lines.append("flavors=$(openstack flavor list --all --format value --column Name)")
    for flavor in wanted:
        lines += (f"\n# {flavor.label}.", *_commands(flavor))
    return "\n".join(lines) + "\n"


def _placement(*words: str) -> str:
    return shlex.join(("openstack", "--os-placement-api-version", "1.7", *words))


def _commands(flavor: Flavor) -> Iterator[str]:
    name = shlex.quote(flavor.name)
    yield f'if ! echo "$flavors" | grep -qxF {name}; then'
    size = f"--vcpus {flavor.vcpus} --ram {flavor.ram} --disk {flavor.disk}"
    yield f"    openstack flavor create {name} {size}"
    if _ALIAS not in flavor.properties:
        yield f"elif openstack flavor show {name} --format json | grep -q resources:{VGPU}; then"
        yield f"    openstack flavor unset {name} --property resources:{VGPU}"
    yield "fi"
    settings = [shlex.join(("--property", f"{k}={v}")) for k, v in flavor.properties.items()]
    yield " \\\n    ".join((f"openstack flavor set {name}", *settings))
