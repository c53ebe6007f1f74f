"""Tells whether Nova has work under way on this host that a restart would lose."""

from collections.abc import Collection, Mapping, Sequence

from node_agent.model.virt import GuestActivity

_BUILD_SECONDS = 360.0
"""For so long after Nova has defined a domain, it may still be waiting for the domain's ports."""
SETTLE_SECONDS = 10.0
"""Once a new domain runs, Nova is given so long to record that the server is active."""


def find(
    consumers: Collection[str],
    guests: Sequence[GuestActivity],
    running_since: Mapping[str, float],
    now: float,
) -> dict[str, str]:
    """Describe each piece of work, by its consumer's or its domain's UUID.

    `running_since` says from when on each domain has been seen to run.
    """
    found = {}
    for consumer in sorted(set(consumers) - {guest.id for guest in guests}):
        found[consumer] = f"{consumer} has an allocation here, and no domain"
    for guest in guests:
        is_new = guest.defined_at is not None and now - guest.defined_at < _BUILD_SECONDS
        if guest.has_job:
            found[guest.id] = f"the domain {guest.id} is being migrated or copied"
        elif guest.defined_at is not None and guest.id not in consumers:
            found[guest.id] = f"the domain {guest.id} has no allocation here"
        elif is_new and now - running_since.get(guest.id, now) < SETTLE_SECONDS:
            found[guest.id] = f"the domain {guest.id} is still starting"
    return found
