"""Works out the next history from the last one, the host and the time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from node_agent.model.gpu import Gpu
from node_agent.model.health import HealthRules
from node_agent.model.history import Card, FenceRequest, History
from node_agent.model.host import Host
from node_agent.model.signals import LogEntry, Logged
from node_agent.model.snapshot import SeenGpu
from node_agent.model.text import listed
from node_agent.policy import catalogue
from node_agent.policy.classify import GpuRules
from node_agent.policy.health import fences, identity, xids
from node_agent.policy.health.annotation import Annotation
from node_agent.policy.health.faults import FaultTracker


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
    known = [
        card
        for card in (*history.cards, *_without_history(seen, history))
        if card.address in hardware.possible_gpus
        or not (card.address in hardware.addresses and gpu_rules.rules_out(card.id))
    ]
    position = -1 if rebooted else history.log_position
    logged = host.signals.log.entries if host.signals.log else ()
    entries = [each for each in logged if each.position > position and matters(each, rules)]
    gpus = {gpu.address: gpu for gpu in hardware.gpus}
    cards = []
    for card in identity.match_cards(known, hardware, recent=now - rules.grace):
        tracker = FaultTracker(card, rules, now)
        if rebooted:
            tracker.after_reboot()
        if gpu := gpus.get(card.address):
            tracker.check_sysfs(gpu)
        elif card.address not in hardware.unidentified:
            tracker.mark_missing()
        tracker.check_log(each for each in entries if _concerns(each, card, gpu))
        if gpu and host.signals.dcgm and card.address in host.signals.dcgm.gpus:
            tracker.check_dcgm(host.signals.dcgm.gpus[card.address])
        tracker.check_vendor_file(host.vendor.at(card.address))
        cards.append(fences.follow_faults(card, tracker.result(), rules, now))
    staying = {(card.address, card.id) for card in cards}
    left = [
        function
        for gpu in seen
        if (gpu.address, gpu.id) not in staying and not gpu_rules.rules_out(gpu.id)
        for function in gpu.functions
    ]
    in_use = {function.address for gpu in hardware.gpus for function in gpu.functions}
    return History(
        cards=fences.enforce(cards, rules),
        boot=boot,
        log_position=max((each.position for each in entries), default=position),
        vacated=history.vacated.union(left) - in_use,
    )


def annotate(
    history: History, annotation: Annotation, seen: Iterable[SeenGpu], now: float
) -> History:
    """Return the history with the annotation's fences. A VF's address stands for its card."""
    requests = annotation.requests
    reasons = {
        gpu.address: requests[function]
        for gpu in seen
        for function in sorted(gpu.functions & requests.keys(), reverse=True)
    }

    def request(card: Card) -> FenceRequest | None:
        if card.address not in reasons:
            return card.by_annotation if annotation.problem else None
        return FenceRequest(
            reasons[card.address], card.by_annotation.since if card.by_annotation else now
        )

    cards = (replace(card, by_annotation=request(card)) for card in history.cards)
    return replace(history, cards=tuple(cards))


def annotation_notes(annotation: Annotation | None, seen: Iterable[SeenGpu]) -> Iterator[str]:
    """Yield what is wrong with the annotation."""
    if annotation is None:
        return
    if annotation.problem:
        yield annotation.problem
    if unknown := set(annotation.requests).difference(*(gpu.functions for gpu in seen)):
        yield f"The fence annotation names {listed(sorted(unknown))}, which is no GPU here."


def _without_history(seen: Iterable[SeenGpu], history: History) -> Iterator[Card]:
    """Yield a record for each GPU that has none, as in a state file of format 1."""
    for gpu in seen:
        if not history.card(gpu.address):
            vendor = catalogue.VENDORS.get(gpu.id.vendor, f"Vendor {gpu.id.vendor}")
            model = catalogue.model_name(gpu.id, None) or f"Device {gpu.id.product}"
            yield Card(gpu.address, gpu.id, vendor, model)


def _concerns(entry: LogEntry, card: Card, gpu: Gpu | None) -> bool:
    if entry.device is None or entry.device.shares_slot(card.address):
        return True
    if gpu is None:
        return False
    return entry.device == gpu.vitals.port or any(vf.address == entry.device for vf in gpu.vfs)
