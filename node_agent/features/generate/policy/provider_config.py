"""A provider.yaml, with which Nova keeps the GPU traits itself, even on a recreated provider."""

from collections.abc import Iterable

from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json
from node_agent.policy.nova.plan import Plan
from node_agent.policy.providers import Device, child_name


def document(plan: Plan) -> Json:
    def child(function: PciAddress, is_mdev_parent: bool, traits: Iterable[str]) -> Json:
        name = child_name(plan.root_name, Device(function, is_mdev_parent))
        return _provider({"name": name}, traits)

    return {
        "meta": {"schema_version": "1.0"},
        "providers": [
            _provider({"uuid": "$COMPUTE_NODE"}, plan.root_traits),
            *(child(p, True, card.traits) for card in plan.mdev_cards for p in card.parents),
            *(child(card.gpu.address, False, card.traits) for card in plan.pci_cards),
        ],
    }


def _provider(identification: Json, traits: Iterable[str]) -> Json:
    return {"identification": identification, "traits": {"additional": sorted(traits)}}
