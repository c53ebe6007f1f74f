"""Keeps the root provider's traits in spec.customTraits, beside those of other writers."""

from collections.abc import Set

from node_agent.clients.hypervisors import HypervisorClient
from node_agent.model.hypervisor import Hypervisor
from node_agent.model.outcome import Verdict
from node_agent.model.reasons import Reason
from node_agent.policy.traits import merge
from node_agent.state.store import Store

NODE_ANNOTATION = "nova.openstack.cloud.sap/custom-traits"


def planned(current: Hypervisor, wanted: Set[str], existing: Set[str], store: Store) -> list[str]:
    """Return what spec.customTraits should be.

    A trait is added only once it exists in Placement.
    """
    own = store.read().spec_traits.get(current.key, set())
    result = merge(current.custom_traits, wanted & existing, own - wanted)
    if result == set(current.custom_traits) and not result & wanted:
        return list(current.custom_traits)
    # The operator compares it with a sorted list, in order.
    return sorted(result)


def obstacle(client: HypervisorClient, current: Hypervisor, traits: list[str]) -> Verdict | None:
    """Return why spec.customTraits cannot be set to `traits`, or None if it can."""
    if current.spec_is_frozen:
        message = "spec.customTraits cannot change while spec.maintenance is termination."
        return Verdict(False, Reason.SPEC_IMMUTABLE, message)
    annotation = client.node_annotation(NODE_ANNOTATION)
    if annotation is None:
        return None
    listed = {name.strip() for name in annotation.split(",")} - {""}
    removed = set(current.custom_traits).difference(traits)
    needed = ",".join(sorted(listed.union(traits) - removed))
    return Verdict(
        False,
        "TraitsAnnotationOverrides",
        f"The Node's annotation overwrites spec.customTraits. Remove it, or set "
        f"{NODE_ANNOTATION}={needed}",
    )


def record_additions(current: Hypervisor, traits: list[str], store: Store) -> None:
    with store.update() as state:
        added = set(traits).difference(current.custom_traits)
        state.spec_traits.setdefault(current.key, set()).update(added)


def forget_removed(current: Hypervisor, wanted: Set[str], store: Store) -> None:
    still = wanted | set(current.custom_traits)
    if not store.read().spec_traits.get(current.key, set()) <= still:
        with store.update() as state:
            state.spec_traits.setdefault(current.key, set()).intersection_update(still)
