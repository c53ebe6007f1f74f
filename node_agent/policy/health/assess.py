"""Works out the next history from the last one, the host and the time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from node_agent.model.gpu import Gpu, Nameplate
from node_agent.model.health import BY_ANNOTATION, HealthRules
from node_agent.model.history import Card, FenceRequest, History, SwitchFault
from node_agent.model.host import Host
from node_agent.model.signals import DcgmValues, LogEntry, Logged
from node_agent.model.snapshot import SeenGpu
from node_agent.model.text import listed
from node_agent.model.vendor import VendorDevice
from node_agent.policy import catalogue, memo
from node_agent.policy.classify import GpuRules
from node_agent.policy.health import fences, identity, xids
from node_agent.policy.health.annotation import Annotation
from node_agent.policy.health.faults import FaultTracker


class _Evidence(NamedTuple):
    """All that one scan tells of one card, apart from what its Gpu holds."""

    nameplate: Nameplate
    type_names: Mapping[str, str]
    rebooted: bool
    is_missing: bool
    entries: tuple[LogEntry, ...]
    switch_faults: tuple[SwitchFault, ...]
    dcgm: DcgmValues | None
    is_listed: bool
    """False for a card that the configuration leaves out."""
    vendor_device: VendorDevice | None


def matters(entry: LogEntry, rules: HealthRules) -> bool:
    """Whether the log entry can add or clear a fault."""
    if entry.kind is not Logged.XID:
        return True
    return xids.announces_recovery(entry) or xids.meaning(entry, rules) is not None


def assess(
    history: History,
    seen: Sequence[SeenGpu],
    host: Host,
    gpu_rules: GpuRules,
    rules: HealthRules,
    now: float,
) -> History:
    """Return the history with this scan's evidence counted, or unchanged if sysfs is unreadable.

    `seen` are the GPUs of the previous scan.
    """
    if host.sysfs_problem:
        return history
    hardware, boot = host.hardware, host.signals.boot or history.boot
    rebooted = history.boot not in (None, boot)
    if rebooted:
        history = replace(history, log_position=-1, log_time=-1, switch_faults=())
    entries = _new_entries(history, host, rules)
    switch_faults = _switch_faults(history.switch_faults, entries)
    possible_gpus = hardware.possible_gpus
    type_names = identity.type_names(hardware.gpus)

    def is_left_out(card: Card) -> bool:
        is_no_gpu = card.address not in possible_gpus and card.address in hardware.addresses
        return is_no_gpu and gpu_rules.rules_out(card.id)

    known = [*history.cards, *_without_history(seen, history)]
    gpus = {gpu.address: gpu for gpu in hardware.gpus}
    dcgm = host.signals.dcgm.gpus if host.signals.dcgm else {}
    cards = []
    for card in identity.match_cards(known, host, recent=now - rules.grace):
        gpu = gpus.get(card.address)
        is_listed = not is_left_out(card)
        evidence = _Evidence(
            nameplate=host.nameplate(card.address),
            type_names=type_names[gpu.id] if gpu else {},
            rebooted=rebooted,
            is_missing=not gpu and is_listed and card.address not in hardware.unidentified,
            entries=tuple(each for each in entries if concerns(each, card, gpu)),
            switch_faults=switch_faults,
            dcgm=dcgm.get(card.address) if gpu else None,
            is_listed=is_listed,
            vendor_device=host.vendor.at(card.address),
        )
        if not _is_at_rest(card, gpu, evidence, rules):
            card = memo.unless_equal(_assessed(card, gpu, evidence, rules, now), card)
        cards.append(card)
    # A card that the configuration leaves out is forgotten, unless a fence would go with it.
    cards = [card for card in cards if card.is_fenced or card.hold or not is_left_out(card)]
    staying = {(card.address, card.id) for card in cards}
    left = [
        function
        for gpu in seen
        if (gpu.address, gpu.id) not in staying and not gpu_rules.rules_out(gpu.id)
        for function in gpu.functions
    ]
    vacated = history.vacated.union(left)
    if vacated:
        vacated -= {function.address for gpu in hardware.gpus for function in gpu.functions}
    positions = (each.position for each in entries if each.position is not None)
    times = (each.microseconds or 0 for each in entries if each.position is None)
    return replace(
        history,
        cards=fences.enforce(cards, rules),
        boot=boot,
        log_position=max(positions, default=history.log_position),
        log_time=max(times, default=history.log_time),
        switch_faults=switch_faults,
        vacated=vacated,
    )


@memo.per_card
def _is_at_rest(card: Card, gpu: Gpu | None, evidence: _Evidence, rules: HealthRules) -> bool:
    """Whether the evidence leaves the record as it is, whatever the time.

    Only a fault, a missing answer or a hold-down depends on the time. A card without them can
    therefore be assessed at any time.
    """
    if card.faults or card.hold or card.silent_since is not None:
        return False
    return _assessed(card, gpu, evidence, rules, now=0.0) == card


def _assessed(
    card: Card, gpu: Gpu | None, evidence: _Evidence, rules: HealthRules, now: float
) -> Card:
    card = card if card.tag else replace(card, tag=f"{card.address} {now:.3f}")
    if gpu:
        card = identity.with_nameplate(card, evidence.nameplate, evidence.rebooted)
        card = identity.with_type_names(card, evidence.type_names)
    tracker = FaultTracker(card, rules, now)
    if evidence.rebooted:
        tracker.after_reboot()
    if gpu:
        tracker.check_sysfs(gpu)
    elif evidence.is_missing:
        tracker.mark_missing()
    tracker.check_log(evidence.entries, gpu)
    tracker.check_fabric(evidence.switch_faults)
    if evidence.dcgm is not None:
        tracker.check_dcgm(evidence.dcgm)
    if evidence.is_listed:
        tracker.check_vendor_file(evidence.vendor_device)
    return fences.follow_faults(card, tracker.result(), rules, now)


def annotate(
    history: History, annotation: Annotation, seen: Iterable[SeenGpu], now: float
) -> History:
    """Return the history with the annotation's fences. A VF's address stands for its card.

    An entry follows the card that it has fenced, even if another card takes over that address.
    """
    requests = annotation.requests
    functions = {gpu.address: gpu.functions for gpu in seen}
    spoken_for = {
        (fence.asked_as, fence.reason)
        for card in history.cards
        if (fence := card.fences.get(BY_ANNOTATION))
        and fence.asked_as not in functions.get(card.address, ())
    }

    def annotated(card: Card) -> Card:
        earlier = card.fences.get(BY_ANNOTATION)
        is_still_asked = bool(earlier and earlier.asked_as in requests)
        own = sorted(each for each in requests if each in functions.get(card.address, ()))
        if earlier is None or is_still_asked:  # Otherwise its entry has been renamed.
            own = [each for each in own if (each, requests[each]) not in spoken_for]
        if own:
            since = earlier.since if earlier else now
            return card.with_fence(BY_ANNOTATION, FenceRequest(requests[own[0]], since, own[0]))
        if annotation.problem or is_still_asked:
            return card
        return card.with_fence(BY_ANNOTATION, None)

    return replace(history, cards=tuple(map(annotated, history.cards)))


def annotation_notes(
    annotation: Annotation | None, history: History, seen: Sequence[SeenGpu]
) -> Iterator[str]:
    """Yield what is wrong with the annotation."""
    if annotation is None:
        return
    if annotation.problem:
        yield annotation.problem
    functions, moved = {gpu.address: gpu.functions for gpu in seen}, set()
    for card in history.cards:
        fence = card.fences.get(BY_ANNOTATION)
        if fence and fence.asked_as and fence.asked_as not in functions.get(card.address, ()):
            moved.add(fence.asked_as)
            yield f"The fence annotation names {fence.asked_as}, which is now {card.address}."
    if unknown := set(annotation.requests).difference(moved, *functions.values()):
        yield f"The fence annotation names {listed(sorted(unknown))}, which is no GPU here."


def _new_entries(history: History, host: Host, rules: HealthRules) -> list[LogEntry]:
    return [
        each
        for each in (host.signals.log.entries if host.signals.log else ())
        if (each.position is None or each.position > history.log_position)
        and (each.microseconds is None or each.microseconds > history.log_time)
        and matters(each, rules)
    ]


def _switch_faults(
    earlier: Iterable[SwitchFault], entries: Iterable[LogEntry]
) -> tuple[SwitchFault, ...]:
    """Add the new fatal SXids. Loading NVIDIA's driver resets the switches, and ends them."""
    faults = dict.fromkeys(earlier)
    for entry in entries:
        if entry.kind is Logged.DRIVER_LOADED:
            faults.clear()
        elif entry.kind is Logged.FATAL_SXID and entry.device:
            faults[SwitchFault(entry.device, entry.xid)] = None
    return tuple(faults)


def _without_history(seen: Iterable[SeenGpu], history: History) -> Iterator[Card]:
    """Yield a record for each GPU that has none, as in a state file of format 1."""
    on_record = {card.address for card in history.cards}
    for gpu in seen:
        if gpu.address not in on_record:
            vendor = catalogue.VENDORS.get(gpu.id.vendor, f"Vendor {gpu.id.vendor}")
            model = catalogue.model_name(gpu.id, None) or f"Device {gpu.id.product}"
            yield Card(gpu.address, gpu.id, vendor, model)


def concerns(entry: LogEntry, card: Card, gpu: Gpu | None) -> bool:
    """Whether a kernel message is about this card, or about a port above it."""
    if entry.device is None:
        return True
    is_pcie_error = entry.kind in (Logged.FATAL_PCIE_ERROR, Logged.CONTAINMENT)
    if gpu and any(vf.address == entry.device for vf in gpu.vfs):
        # A VF that fails to start or to reset leaves the others working.
        return is_pcie_error or entry.kind is Logged.XID
    # A port's fatal error resets everything below it, and one that is off hides it.
    cuts_off = is_pcie_error or entry.kind is Logged.INACCESSIBLE
    is_above = cuts_off and str(entry.device) in card.upstream
    return is_above or entry.device.shares_slot(card.address)
