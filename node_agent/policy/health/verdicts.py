"""Turns the history into a verdict and a fence for each GPU."""

from collections.abc import Iterator, Sequence

from node_agent.model.gpu import Health
from node_agent.model.health import (
    BY_ANNOTATION,
    BY_COMMAND,
    BY_FAULT,
    BY_FINDING,
    Fence,
    GpuHealth,
    HealthRules,
    HostHealth,
)
from node_agent.model.history import Card, History, Lasts
from node_agent.model.host import Host
from node_agent.model.hypervisor import FENCE_ANNOTATION
from node_agent.model.reasons import FaultReason
from node_agent.model.text import counted, sentence
from node_agent.policy import memo
from node_agent.policy.health import advice, fences

_UNTIL = {
    Lasts.WHILE_SEEN: "it has been healthy for {wait} s",
    Lasts.UNTIL_QUIET: "it has had no such error for {wait} s",
    Lasts.UNTIL_RESET: "`{reset}` has passed, or {wait} s after a reboot or a driver reload",
    Lasts.UNTIL_UNFENCE: "`{clear}` is run after it has been seen to",
}


def summarise(history: History, host: Host, rules: HealthRules) -> HostHealth:
    gpus = {gpu.address: gpu for gpu in host.gpus}
    present = host.hardware.possible_gpus
    verdicts = {}
    timers = {}
    for card in history.cards:
        gpu = gpus.get(card.address)
        on_bus = gpu.health if gpu else Health.UNKNOWN
        is_present = card.address in present
        verdicts[card.address] = _of_card(card, on_bus, is_present, rules, len(history.cards))
        if moment := min(filter(None, _timers(card, rules)), default=None):
            timers[card.address] = moment
    return HostHealth(
        gpus=verdicts,
        silent=frozenset(c.address for c in history.cards if c.silent_since is not None),
        notes=host.signals.problems,
        switch_faults=history.switch_faults,
        others=tuple(
            sentence(f"{each.uuid} of {each.file} is Unhealthy: {each.complaint}")
            for each in host.vendor.devices
            if each.healthy is False and each.address is None
        ),
        timers={} if host.sysfs_problem else timers,
    )


@memo.per_card
def _of_card(
    card: Card, on_bus: Health, is_present: bool, rules: HealthRules, gpus: int
) -> GpuHealth:
    health, reason, message = _verdict(card, on_bus, is_present)
    return GpuHealth(
        *(card.address, card.id, card.vendor, card.model, card.numa_node),
        present=is_present,
        health=health,
        reason=reason,
        message=message,
        fence=_fence(card, rules, gpus),
        advice=advice.for_card(card),
        next_step=advice.next_step(card),
        slot=card.slot,
        serial=card.serial,
        uuid=card.uuid,
        widest_link=card.widest_link,
        firmware=card.firmware,
        tag=card.tag,
        type_names=card.type_names,
    )


def _verdict(card: Card, on_bus: Health, is_present: bool) -> tuple[Health, str | None, str | None]:
    if faults := fences.worst_first(card.faults):
        return faults[0].health, faults[0].reason, " ".join(sentence(f.message) for f in faults)
    if card.silent_since is not None:
        return (
            Health.UNKNOWN,
            FaultReason.NOT_ANSWERING,
            "It has just stopped answering, as during a reset.",
        )
    if on_bus is Health.HEALTHY:
        return Health.HEALTHY, None, None
    if not is_present:
        return (
            Health.UNKNOWN,
            "LeftOut",
            "It no longer counts as a GPU, and is listed for its fence.",
        )
    return Health.UNKNOWN, "NotRead", "No fault is known, but it is powered off or cannot be read."


def _fence(card: Card, rules: HealthRules, gpus: int) -> Fence | None:
    unfence = f"node-agent unfence {card.address}"
    ends_by_source = {
        BY_COMMAND: f"`{unfence}` is run",
        BY_ANNOTATION: f"it is taken out of the annotation {FENCE_ANNOTATION}",
        BY_FINDING: "that finding is gone",
    }
    requests = card.fence_requests
    for source in sorted(requests):
        ends_by_source.setdefault(source, f"the {source} step has succeeded")
    parts = [
        (source, requests[source].reason, requests[source].since, until)
        for source, until in ends_by_source.items()
        if source in requests
    ]
    asked, is_cleared_by_hand = bool(parts), False
    if hold := card.hold:
        wait = f"{fences.hold_down(card, rules):g}"
        durations = (each.lasts for each in card.unhealthy)
        longest = max(durations, key=list(Lasts).index, default=Lasts.WHILE_SEEN)
        reset = f"node-agent reset {card.address}"
        until = _UNTIL[longest].format(wait=wait, clear=f"{unfence} --clear-faults", reset=reset)
        is_cleared_by_hand = longest is Lasts.UNTIL_UNFENCE  # That lifts a fence by hand too.
        parts.append((BY_FAULT, hold.reason, hold.since, until))
    if not parts:
        return None
    sources, reasons, starts, ends = zip(*parts, strict=True)
    return Fence(
        sources,
        reason="; ".join(reasons),
        since=min(starts),
        until=_all_of(ends[1:] if is_cleared_by_hand and BY_COMMAND in requests else ends),
        lifts_at=None if asked else fences.lifts_at(card, rules),
        withheld=None if card.is_fenced else _why_withheld(rules, gpus),
    )


def _all_of(ends: Sequence[str]) -> str:
    numbered = (f"({number}) {each}" for number, each in enumerate(ends, 1))
    return f"all of this holds: {'; '.join(numbered)}" if ends[1:] else ends[0]


def _why_withheld(rules: HealthRules, gpus: int) -> str:
    if not rules.enforce:
        return "[health] fencing is report."
    most = counted(fences.limit(gpus, rules), "GPU")
    return (
        f"[health] max_fenced lets unhealthy_xids and vendor files take only {most} of this host."
    )


def _timers(card: Card, rules: HealthRules) -> Iterator[float | None]:
    if card.silent_since is not None and not any(fault.is_absence for fault in card.faults):
        yield card.silent_since + rules.grace
    yield from (fences.expiry(card, fault, rules) for fault in card.faults)
    yield fences.lifts_at(card, rules)
