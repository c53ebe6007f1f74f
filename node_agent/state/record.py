"""The state file's content and its format."""

from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from node_agent.model.binding import Binding
from node_agent.model.gpu import Mdev
from node_agent.model.history import History
from node_agent.model.intent import SeenGpu
from node_agent.model.lifecycle import Decommission, Lifecycle
from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.provider import TreeLedger
from node_agent.state import history_record
from node_agent.state.fields import NOTHING, counts, optional, strings, typed

FORMAT_VERSION = 2


@dataclass(slots=True)
class State:
    sysroot: str
    withdrawn: bool = False
    backend: str | None = None
    gpus: tuple[SeenGpu, ...] = ()
    trees: dict[str, TreeLedger] = field(default_factory=dict)
    """By the root provider's UUID."""
    spec_traits: dict[str, set[str]] = field(default_factory=dict)
    """What the agent put into spec.customTraits, by API group and name."""
    history: History = field(default_factory=History)
    announced: dict[str, str] = field(default_factory=dict)
    """What the last Event said of each GPU that is not simply healthy."""
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    bindings: dict[PciAddress, Binding] = field(default_factory=dict)
    """The functions that the agent has moved to VFIO."""


def encode(state: State) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "sysroot": state.sysroot,
        "withdrawn": state.withdrawn,
        "backend": state.backend,
        "gpus": [
            {
                "address": str(gpu.address),
                "id": str(gpu.id),
                "traits": sorted(gpu.traits),
                "passthrough": gpu.passthrough,
                "vgpu": gpu.vgpu,
                "vgpuMissingSince": gpu.vgpu_missing_since,
                "vfs": [str(vf) for vf in sorted(gpu.vfs)],
                "mdevs": [
                    {"uuid": m.uuid, "type": m.type, "parent": str(m.parent)} for m in gpu.mdevs
                ],
            }
            for gpu in state.gpus
        ],
        "trees": {
            root: {
                "rootName": tree.root_name,
                "foundFor": tree.found_for,
                "traits": _encode_sets(tree.traits),
                "classes": _encode_sets(tree.classes),
                "reservedBefore": {k: dict(v) for k, v in tree.reserved_before.items() if v},
                "reopening": dict(tree.reopening),
            }
            for root, tree in state.trees.items()
        },
        "specTraits": _encode_sets(state.spec_traits),
        "health": history_record.encode(state.history),
        "announced": dict(state.announced),
        "lifecycle": _encode_lifecycle(state.lifecycle),
        "bindings": {
            str(address): {"driver": each.driver, "override": each.override}
            for address, each in state.bindings.items()
        },
    }


def decode(document: Any) -> State:
    """Raises KeyError, TypeError or ValueError for anything but a whole state."""
    if document["version"] == 1:
        document = _from_version_1(document)
    return State(
        sysroot=typed(document["sysroot"], str),
        withdrawn=typed(document["withdrawn"], bool),
        backend=typed(document["backend"], str, NOTHING),
        gpus=tuple(
            SeenGpu(
                PciAddress.parse(typed(gpu["address"], str)),
                PciId.parse(typed(gpu["id"], str)),
                frozenset(strings(gpu["traits"])),
                passthrough=typed(gpu["passthrough"], bool),
                vgpu=typed(gpu["vgpu"], bool),
                vgpu_missing_since=typed(gpu["vgpuMissingSince"], float, int, NOTHING),
                vfs=frozenset(map(PciAddress.parse, strings(gpu["vfs"]))),
                mdevs=tuple(map(_decode_mdev, typed(gpu["mdevs"], list))),
            )
            for gpu in typed(document["gpus"], list)
        ),
        trees={root: _decode_tree(tree) for root, tree in typed(document["trees"], dict).items()},
        spec_traits=_decode_sets(document["specTraits"]),
        history=history_record.decode(document["health"]),
        announced={key: typed(v, str) for key, v in typed(document["announced"], dict).items()},
        lifecycle=_decode_lifecycle(document["lifecycle"]),
        bindings={
            PciAddress.parse(address): Binding(
                typed(v["driver"], str, NOTHING), typed(v["override"], str, NOTHING)
            )
            for address, v in typed(document["bindings"], dict).items()
        },
    )


def _from_version_1(document: Any) -> Any:
    trees = {
        uuid: tree | {"reopening": {}} for uuid, tree in typed(document["trees"], dict).items()
    }
    gpus = [gpu | {"mdevs": []} for gpu in typed(document["gpus"], list)]
    return encode(State("")) | document | {"trees": trees, "gpus": gpus}


def _encode_lifecycle(lifecycle: Lifecycle) -> dict[str, Any]:
    return {
        "decommission": optional(lifecycle.decommission, str),
        "verdicts": {
            name: {"ok": each.ok, "reason": each.reason, "message": each.message}
            for name, each in lifecycle.verdicts.items()
        },
        "onboarding": lifecycle.onboarding,
        "testMdevs": {uuid: str(parent) for uuid, parent in lifecycle.test_mdevs.items()},
    }


def _decode_lifecycle(document: Any) -> Lifecycle:
    return Lifecycle(
        decommission=optional(document["decommission"], Decommission),
        verdicts={
            name: Verdict(
                typed(v["ok"], bool, NOTHING), typed(v["reason"], str), typed(v["message"], str)
            )
            for name, v in typed(document["verdicts"], dict).items()
        },
        onboarding=typed(document["onboarding"], str, NOTHING),
        test_mdevs={
            str(UUID(uuid)): PciAddress.parse(typed(parent, str))
            for uuid, parent in typed(document["testMdevs"], dict).items()
        },
    )


def _decode_mdev(mdev: Any) -> Mdev:
    parent = PciAddress.parse(typed(mdev["parent"], str))
    return Mdev(typed(mdev["uuid"], str), typed(mdev["type"], str, NOTHING), parent)


def _decode_tree(tree: Any) -> TreeLedger:
    reserved = typed(tree["reservedBefore"], dict)
    return TreeLedger(
        root_name=typed(tree["rootName"], str),
        traits=_decode_sets(tree["traits"]),
        reserved_before={uuid: counts(classes) for uuid, classes in reserved.items()},
        classes=_decode_sets(tree["classes"]),
        found_for=typed(tree["foundFor"], str, NOTHING),
        reopening=counts(tree["reopening"]),
    )


def _encode_sets(sets: dict[str, set[str]]) -> dict[str, list[str]]:
    return {key: sorted(names) for key, names in sets.items() if names}


def _decode_sets(lists: Any) -> dict[str, set[str]]:
    return {key: set(strings(names)) for key, names in typed(lists, dict).items()}
