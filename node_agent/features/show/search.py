"""Finds the hosts that have a card or a guest of some name."""

import contextlib

from node_agent.documents import parse
from node_agent.model.plain_json import Json
from node_agent.objects.source import Objects
from node_agent.policy import card_facts
from node_agent.policy.published import MALFORMED, Age
from node_agent.status import HostStatus

_MOST_HOSTS = 16


def hosts_with(name: str, objects: Objects) -> list[tuple[Json, Age]]:
    """Return their Hypervisors. After a move two hosts have a guest, so the likelier is first."""
    heartbeats: dict[str, Json] = {}
    found: list[tuple[Json, bool]] = []
    for document in objects.hypervisors(heartbeats):
        with contextlib.suppress(*MALFORMED):
            status = parse(document["status"], HostStatus)
            if len(found) < _MOST_HOSTS and card_facts.addresses_named(status, name):
                guests = status.gpu.guests or ()
                is_running = any(g.running for g in guests if name.lower() in (g.id, g.name))
                found.append((document, is_running))
    found.sort(key=lambda pair: not pair[1])
    aged = [(doc, objects.age(doc, heartbeats.get(doc["metadata"]["name"]))) for doc, _ in found]
    return sorted(aged, key=lambda pair: pair[1].is_silent)
