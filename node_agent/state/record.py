"""The state file's content and its format."""

from dataclasses import dataclass, field
from typing import Any

from node_agent.model.intent import SeenGpu
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.provider import TreeLedger

FORMAT_VERSION = 1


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
            }
            for root, tree in state.trees.items()
        },
        "specTraits": _encode_sets(state.spec_traits),
    }


def decode(document: Any) -> State:
    """Raises KeyError, TypeError or ValueError for anything but a whole state."""
    return State(
        sysroot=_typed(document["sysroot"], str),
        withdrawn=_typed(document["withdrawn"], bool),
        backend=_typed(document["backend"], str, type(None)),
        gpus=tuple(
            SeenGpu(
                PciAddress.parse(_typed(gpu["address"], str)),
                PciId.parse(_typed(gpu["id"], str)),
                frozenset(_strings(gpu["traits"])),
                passthrough=_typed(gpu["passthrough"], bool),
                vgpu=_typed(gpu["vgpu"], bool),
                vgpu_missing_since=_typed(gpu["vgpuMissingSince"], float, int, type(None)),
                vfs=frozenset(map(PciAddress.parse, _strings(gpu["vfs"]))),
            )
            for gpu in _typed(document["gpus"], list)
        ),
        trees={root: _decode_tree(tree) for root, tree in _typed(document["trees"], dict).items()},
        spec_traits=_decode_sets(document["specTraits"]),
    )


def _decode_tree(tree: Any) -> TreeLedger:
    reserved = {
        uuid: {name: _typed(amount, int) for name, amount in _typed(classes, dict).items()}
        for uuid, classes in _typed(tree["reservedBefore"], dict).items()
    }
    traits, classes = _decode_sets(tree["traits"]), _decode_sets(tree["classes"])
    found_for = _typed(tree["foundFor"], str, type(None))
    return TreeLedger(_typed(tree["rootName"], str), traits, reserved, classes, found_for)


def _encode_sets(sets: dict[str, set[str]]) -> dict[str, list[str]]:
    return {key: sorted(names) for key, names in sets.items() if names}


def _decode_sets(lists: Any) -> dict[str, set[str]]:
    return {key: set(_strings(names)) for key, names in _typed(lists, dict).items()}


def _strings(values: Any) -> list[str]:
    return [_typed(value, str) for value in _typed(values, list)]


def _typed(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise TypeError(f"a {type(value).__name__} stands where a {kinds[0].__name__} belongs")
    return value
