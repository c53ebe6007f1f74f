"""`fence --host` and `unfence --host`: they edit the annotation, and wait for that host's agent."""

import contextlib
import json
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from node_agent.agent.changes import Changes
from node_agent.agent.fencing import FenceChanges
from node_agent.clients.failures import retry_when_stale
from node_agent.clients.hypervisors import HypervisorClient
from node_agent.cmd import remote
from node_agent.cmd.invocation import Invocation
from node_agent.cmd.remote import RemoteHost
from node_agent.documents import parse, to_json
from node_agent.model.errors import BadInput, Refused
from node_agent.model.health import BY_ANNOTATION, PENDING
from node_agent.model.hypervisor import FENCE_ANNOTATION, UNFENCE_ANNOTATION
from node_agent.model.outcome import Change
from node_agent.model.reasons import Reason
from node_agent.model.text import listed
from node_agent.objects.source import Objects
from node_agent.policy import published
from node_agent.policy.health import annotation, manual, report
from node_agent.status import FenceStatus, GpuDetails, HostStatus, UnfenceAnswer, UnfenceRequest

_WAIT_SECONDS, _POLL_SECONDS = 15.0, 0.2


@dataclass(frozen=True, slots=True)
class _Host(RemoteHost):
    client: HypervisorClient


@contextlib.contextmanager
def _connect(call: Invocation) -> Iterator[_Host]:
    settings, name = call.remote_settings, call.arguments.host
    with remote.connected(settings) as api, remote.host_named(Objects(settings), name) as host:
        client = HypervisorClient(api, name, settings.kubernetes.api_group)
        yield _Host(host.name, host.status, host.raw_status, host.age, client)


def run(call: Invocation, reason: str | None) -> int:
    """Fence the cards for this reason, or without one, lift their fences."""
    result = FenceChanges(*Changes.none(call.arguments.dry_run).fields(), "", [])
    with _connect(call) as host:
        owners = _owners(host.status)
        cards = _cards(call.arguments.address, owners, host.name)
        retry_when_stale(lambda: _edit(host, owners, cards, reason, result), lambda: None)
        if not result.dry_run:
            fences = _wait(
                host, lambda found: all(_is_settled(found.get(c), reason) for c in cards)
            )
            result.fences = [fences[card] for card in cards if card in fences]
            (_judge_lifting if reason is None else _judge_fencing)(host, cards, fences, result)
    if host.age.is_silent or not result.changes:
        result.message = f"{result.message} {host.age.sentence(host.name)}".strip()
    return _report(call, host, result)


def ask_service(call: Invocation) -> int:
    """Have the host's service run `unfence` with --clear-faults or --force."""
    given = call.arguments
    result = FenceChanges(*Changes.none(given.dry_run).fields(), "", [])
    with _connect(call) as host:
        owners = _owners(host.status)
        address = given.address
        if address != manual.ALL:
            address = str(manual.parse_address(address))
        # An NVSwitch is no card of the status, and only its host knows it.
        cards = _cards(address, owners, host.name) if address in (manual.ALL, *owners) else []
        if host.age.is_silent:
            cause = f"The agent on {host.name} is silent, and only it can do that"
            raise Refused("NotAnswered", cause, "Start it, or run the command on that host.")
        retry_when_stale(lambda: _edit(host, owners, cards, None, result), lambda: None)
        result.changes.append(Change("hypervisor", "ask", host.name, f"unfence {address}"))
        if not result.dry_run:
            _wait(host, lambda found: all(_is_settled(found.get(card), None) for card in cards))
            name = str(uuid.uuid4())
            request = UnfenceRequest(name, time.time(), address, given.force, given.clear_faults)
            answer = _answer_to(host, request)
            result.message = answer.message
            result.fail(*(Refused("FencedOnHost", error, "") for error in answer.errors))
            result.fences = [
                fence for fence in _details(host).fences or () if fence.pci_address in cards
            ]
    return _report(call, host, result)


def _answer_to(host: _Host, request: UnfenceRequest) -> UnfenceAnswer:
    """Set the annotation until the service has answered. Then it is taken away again."""

    def annotate(text: str | None) -> None:
        def attempt() -> None:
            host.client.annotate(host.client.get(), UNFENCE_ANNOTATION, text)

        retry_when_stale(attempt, lambda: None)

    annotate(json.dumps(to_json(request)))
    try:
        deadline = time.monotonic() + 2 * _WAIT_SECONDS
        while time.monotonic() < deadline:
            if (answer := _details(host).unfence_answer) and answer.id == request.id:
                return answer
            time.sleep(_POLL_SECONDS)
    finally:
        annotate(None)
    cause = f"The service on {host.name} has not answered"
    raise Refused("NotAnswered", cause, "Check that it runs, or run the command on that host.")


def _details(host: _Host) -> GpuDetails:
    return parse(published.printable(host.client.get().status.get("gpu") or {}), GpuDetails)


def _report(call: Invocation, host: _Host, result: FenceChanges) -> int:
    if not call.wants_table:
        call.show(to_json(result) | host.fields())
        return max((each.exit_status for each in result.errors), default=0)
    return call.report(result, result.message or None)


def _owners(status: HostStatus) -> dict[str, str]:
    """Return the card of each function's address."""
    owners = {device.pci_address: device.pci_address for device in status.gpu_devices}
    for card in status.gpu.devices or ():
        owners |= {vf.pci_address: card.pci_address for vf in card.vfs}
    return owners


def _cards(wanted: str, owners: dict[str, str], host: str) -> list[str]:
    cards = sorted(set(owners.values()))
    if wanted == manual.ALL and cards:
        return cards
    if wanted != manual.ALL and (card := owners.get(str(manual.parse_address(wanted)))):
        return [card]
    remedy = f"Its GPUs are {listed(cards, 16)}." if cards else "It publishes none."
    raise BadInput("NoSuchGpu", f"{host} has no GPU at {wanted}", remedy)


def _edit(
    host: _Host,
    owners: dict[str, str],
    cards: Collection[str],
    reason: str | None,
    result: FenceChanges,
) -> None:
    current = host.client.get()
    held = annotation.parse(current.fence_annotation)
    if held.problem:
        raise Refused(
            "BadAnnotation", held.problem, "Correct it first, so that nothing in it is lost."
        )
    before = {str(address): text for address, text in held.requests.items()}
    after = {address: text for address, text in before.items() if owners.get(address) not in cards}
    after |= dict.fromkeys(cards, reason) if reason else {}
    if after != before:
        if not result.dry_run:
            text = json.dumps(after, sort_keys=True, ensure_ascii=False) if after else None
            host.client.annotate(current, FENCE_ANNOTATION, text)
        detail = f"{'fence' if reason else 'unfence'} {listed(cards, 16)}"
        result.changes.append(Change("hypervisor", "annotate", host.name, detail))


def _wait(host: _Host, is_done: Callable[[dict[str, FenceStatus]], bool]) -> dict[str, FenceStatus]:
    """Return the host's fences by card, once its agent has answered or the time is up."""
    deadline = time.monotonic() + (0 if host.age.is_silent else _WAIT_SECONDS)
    while True:
        fences = {fence.pci_address: fence for fence in _details(host).fences or ()}
        if is_done(fences) or time.monotonic() >= deadline:
            return fences
        time.sleep(_POLL_SECONDS)


def _is_settled(fence: FenceStatus | None, reason: str | None) -> bool:
    if not (fence and BY_ANNOTATION in fence.sources):
        return reason is None
    return reason is not None and fence.depends_on != PENDING.depends_on


def _judge_fencing(
    host: _Host, cards: list[str], fences: dict[str, FenceStatus], result: FenceChanges
) -> None:
    if fenced := [card for card in cards if card in fences and fences[card].effective]:
        result.message = f"Fenced on {host.name}: {listed(fenced, 16)}."
    if unanswered := [card for card in cards if card not in fences]:
        cause = f"{host.name} has not answered, so {listed(unanswered)} may still be schedulable"
        result.fail(
            Refused("NotAnswered", cause, "The annotation stays, and works once its agent runs.")
        )
    for card in (each for each in cards if each in fences and each not in fenced):
        cause = f"{card} is still schedulable. {fences[card].depends_on}"
        result.fail(Refused(Reason.FENCE_INEFFECTIVE, cause, "The fence works as soon as it can."))


def _judge_lifting(
    host: _Host, cards: list[str], fences: dict[str, FenceStatus], result: FenceChanges
) -> None:
    standing = [fences[card] for card in cards if card in fences and fences[card].enforced]
    for fence in standing:
        if BY_ANNOTATION in fence.sources:
            cause = f"{host.name} has not answered, so {fence.pci_address} keeps its fence"
            result.fail(Refused("NotAnswered", cause, "It is lifted once its agent runs."))
        else:
            cause = report.published_fence_sentence(fence, fence.pci_address)
            result.fail(Refused("FencedOnHost", cause, f"That has to be done on {host.name}."))
    if not (standing or result.changes):
        cause = f"The annotation of {host.name} has no such fence to lift"
        result.fail(Refused("NotFenced", cause, "Nothing has changed."))
    elif not standing:
        result.message = f"The agent on {host.name} has no fence on {listed(cards, 16)}."
