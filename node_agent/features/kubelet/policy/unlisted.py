"""Finds the devices that pods have, but that the kubelet's list leaves out.

The list lacks ordinary init containers, and lacks every pod while the kubelet starts. The
checkpoint has them all, but knows pods only by UID, and keeps those that have ended until the
kubelet next writes it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from node_agent.features.kubelet.model import PodDevices, PodReading


@dataclass(frozen=True, slots=True)
class Sighting:
    """The last time that a pod of the checkpoint was in the kubelet's list."""

    namespace: str
    name: str
    kubelet: str | None
    has_ended: bool = False


def sightings(
    recorded: Sequence[PodDevices], listing: PodReading, earlier: Mapping[str, Sighting]
) -> dict[str, Sighting]:
    """Return the sightings by UID. A pod has ended if the kubelet that listed it no longer does."""
    listed = {(each.container, each.resource, each.ids): each for each in listing.devices}
    found = {}
    for entry in recorded:
        if same := listed.get((entry.container, entry.resource, entry.ids)):
            found[entry.name] = Sighting(same.namespace, same.name, listing.kubelet)
    for uid in {entry.name for entry in recorded} - found.keys():
        if last := earlier.get(uid):
            found[uid] = replace(last, has_ended=last.has_ended or last.kubelet == listing.kubelet)
    return found


def devices(
    recorded: Sequence[PodDevices], listing: PodReading, seen: Mapping[str, Sighting]
) -> Iterator[PodDevices]:
    """Yield the checkpoint's entries that add to the list, under the pod's name if it is known."""
    listed = {(each.resource, device) for each in listing.devices for device in each.ids}
    for entry in recorded:
        if all((entry.resource, device) in listed for device in entry.ids):
            continue
        if (pod := seen.get(entry.name)) is None:
            yield entry
        elif not pod.has_ended:
            yield replace(entry, namespace=pod.namespace, name=pod.name)
