"""Collects what a replay needs to reach the same health and findings, and nothing of a tenant's."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from node_agent.host import kernel_log, kernel_messages, recording
from node_agent.host.nova import excerpt
from node_agent.host.sysroot import Sysroot
from node_agent.model.health import BY_FINDING
from node_agent.model.history import Card, FenceRequest
from node_agent.model.nova import Release
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import one_line
from node_agent.state.record import State, state_file

_MOST_LINES = 2000
_IDENTITY = re.compile(r"(?<=GPU-)[0-9a-f-]{8,}|(?<=[Ss]erial [Nn]umber).*")
_FROM_A_DEVICE = re.compile(
    r"NVRM: |(?:\[drm\] )?[\w-]+ ([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})\.[0-7]"
)


@dataclass(slots=True)
class Evidence:
    """Files for a capture by their path there, and the manifest's fields for them."""

    files: dict[str, bytes] = field(default_factory=dict)
    recorded_at: float | None = None
    nova_files: list[str] = field(default_factory=list)
    nova_release: Release | None = None
    warnings: list[str] = field(default_factory=list)


def collect(
    root: Sysroot,
    snapshot: Snapshot,
    state: State,
    now: float,
    nova_files: Sequence[tuple[str, bytes]],
) -> Evidence:
    found, log = Evidence(nova_release=snapshot.host.nova.release), snapshot.host.signals.log
    lines = _kernel_lines(root, state) if log else []
    if log and log.problem:
        found.warnings.append(log.problem)
    if lines:
        found.files[kernel_log.KMSG] = "".join(f"{each}\n" for each in lines).encode()
    # The log does not tell what an earlier boot has left, nor what a person has cleared.
    cards = state.history.cards
    if lines or any(card.faults or card.is_fenced or card.silent_since for card in cards):
        history = replace(
            state.history,
            cards=tuple(map(_anonymous, cards)),
            boot=None,
            log_position=len(lines) - 1,
            log_time=-1,
            tenants=frozenset(),
        )
        kept = State(
            "/", backend=state.backend, gpus=state.gpus, history=history, effects=state.effects
        )
        found.files[recording.STATE] = state_file(Path(recording.STATE)).encode(kept)
        found.recorded_at = now
    for number, (path, content) in enumerate(excerpt.of(nova_files)):
        found.files[recording.NOVA_FILE.format(number)] = content
        found.nova_files.append(path)
    if snapshot.host.nova.obstacle and not nova_files:
        found.warnings.append(f"nova.conf is left out. {snapshot.host.nova.obstacle.message}")
    return found


def _kernel_lines(root: Sysroot, state: State) -> list[str]:
    """Return the last lines about the GPUs and their ports, as dmesg would print them."""
    devices = {str(each) for gpu in state.gpus for each in gpu.functions}
    devices.update(port for card in state.history.cards for port in card.upstream[1:])
    slots = {each.partition(".")[0] for each in devices}
    kept: deque[str] = deque(maxlen=_MOST_LINES)
    for line in kernel_log.all_lines(root):
        seconds, message = kernel_messages.split(line)
        source = _FROM_A_DEVICE.match(message)
        is_about = source and (source[1] is None or source[1] in slots)
        if is_about or kernel_messages.parse(line, None):
            stamp = "" if seconds is None else f"[{seconds:12.6f}] "
            kept.append(
                stamp + _IDENTITY.sub("*", kernel_messages.without_names(one_line(message, 1000)))
            )
    return list(kept)


def _anonymous(card: Card) -> Card:
    """Remove what identifies the card or a tenant. A person's reason could name either."""

    def unexplained(source: str, request: FenceRequest) -> FenceRequest:
        return request if source == BY_FINDING else replace(request, reason="not captured")

    return replace(
        card,
        serial=None,
        uuid=None,
        unconfirmed_uuid=None,
        use=card.use and replace(card.use, guests=(), boot=None, note=None),
        fences={source: unexplained(source, each) for source, each in card.fence_requests.items()},
        tasks={},
        records={},
    )
