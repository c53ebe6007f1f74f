"""The content of state.json: the State that the agent works with, and its stored form.

The stored form names every field, so that no change to the model changes the format by accident.
A field has a default only if an earlier version of the format lacks it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from node_agent.documents import Document, convert
from node_agent.model.binding import Binding
from node_agent.model.gpu import Health
from node_agent.model.health import BY_ANNOTATION, BY_COMMAND, BY_FINDING, Effect
from node_agent.model.history import FenceRequest, History, Lasts, SwitchFault
from node_agent.model.lifecycle import Decommission, Lifecycle
from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.provider import TreeLedger
from node_agent.model.snapshot import SeenGpu
from node_agent.model.task import Impact, TaskStage
from node_agent.model.use import ProviderMark, Stage
from node_agent.state import migration
from node_agent.state.files import StateFile

FORMAT_VERSION = 4

_PADDING = 16 << 10


@dataclass(slots=True)
class State:
    """All that the agent remembers across restarts."""

    sysroot: str
    withdrawn: bool = False
    backend: str | None = None
    gpus: tuple[SeenGpu, ...] = ()
    trees: dict[str, TreeLedger] = field(default_factory=dict)
    """The agent's own work in Placement, by the root provider's UUID."""
    spec_traits: dict[str, set[str]] = field(default_factory=dict)
    """The traits that the agent added to spec.customTraits, by API group and object name."""
    history: History = field(default_factory=History)
    announced: dict[str, str] = field(default_factory=dict)
    """What the last Kubernetes Event reported for each GPU that is faulty or fenced."""
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    bindings: dict[PciAddress, Binding] = field(default_factory=dict)
    """The former drivers of the functions that the agent has moved to VFIO."""
    effects: dict[PciAddress, Effect] = field(default_factory=dict)
    """What each fence was last seen to do in Placement, for commands that do not ask it."""

    def duplicate(self) -> "State":
        """Return a copy that may be changed. It shares only what is frozen."""
        return replace(
            self,
            trees={uuid: tree.duplicate() for uuid, tree in self.trees.items()},
            spec_traits={key: set(names) for key, names in self.spec_traits.items()},
            announced=dict(self.announced),
            lifecycle=replace(
                self.lifecycle,
                verdicts=dict(self.lifecycle.verdicts),
                test_mdevs=dict(self.lifecycle.test_mdevs),
            ),
            bindings=dict(self.bindings),
            effects=dict(self.effects),
        )

    def drop_empty_entries(self) -> None:
        """Remove empty entries, which carry no information and must not cause a write."""
        self.spec_traits = {key: names for key, names in self.spec_traits.items() if names}
        for tree in self.trees.values():
            tree.traits = {uuid: names for uuid, names in tree.traits.items() if names}
            tree.reserved_before = {uuid: n for uuid, n in tree.reserved_before.items() if n}
            tree.reserved_to = {
                u: n for u, n in tree.reserved_to.items() if u in tree.reserved_before
            }


class _Mdev(Document):
    uuid: str
    type: str | None
    parent: PciAddress


class _Gpu(Document):
    address: PciAddress
    id: PciId
    traits: set[str]
    passthrough: bool
    vgpu: bool
    vgpu_missing_since: float | None
    vfs: set[PciAddress]
    mdevs: tuple[_Mdev, ...] = ()


class _Tree(Document):
    root_name: str
    found_for: str | None
    traits: dict[str, set[str]]
    classes: dict[str, set[str]]
    reserved_before: dict[str, dict[str, int]]
    reopening: dict[str, int] = msgspec.field(default_factory=dict)


class _Tree3(_Tree, kw_only=True):
    reserved_to: dict[str, dict[str, set[int]]]
    allocated: set[str]


class _Fault(Document):
    reason: str
    message: str
    health: Health
    lasts: Lasts
    at: float


class _Fault3(_Fault):
    is_site_rule: bool


class _Hold(Document):
    reason: str
    since: float
    certain: bool
    enforced: bool
    recovered_at: float | None


class _CardBase(Document):
    address: PciAddress
    id: PciId
    vendor: str
    model: str
    subsystem: PciId | None
    serial: str | None
    numa_node: int | None
    driver: str | None
    silent_since: float | None
    widest_link: int | None
    counters: dict[str, int]
    hold: _Hold | None
    relapses: int
    lifted_at: float | None


class _Request(Document):
    reason: str
    since: float


class _Request4(_Request):
    asked_as: PciAddress | None


class _Card2(_CardBase):
    faults: list[_Fault]
    by_command: _Request | None
    by_annotation: _Request | None


class _Use(Document):
    stage: Stage
    since: float
    guests: list[str]
    boot: str | None
    note: str | None
    idle_as: ProviderMark | None
    is_vouched_for: bool


class _Use4(_Use):
    is_backlog: bool
    failures: int
    retry_at: float | None


class _CardSinceVersion3(_CardBase):
    faults: list[_Fault3]
    upstream: list[str]
    tag: str | None
    slot: str | None
    uuid: str | None


class _Card3(_CardSinceVersion3):
    by_command: _Request | None
    by_annotation: _Request | None
    annotated_as: PciAddress | None
    by_finding: _Request | None
    by_work: dict[str, _Request]
    use: _Use | None


class _Task(Document):
    name: str
    impact: Impact
    stage: TaskStage
    reason: str
    since: float
    boot: str | None
    notes: dict[str, Any]


class _Card4(_CardSinceVersion3):
    fences: dict[str, _Request4]
    tasks: dict[str, _Task]
    records: dict[str, dict[str, Any]]
    use: _Use4 | None
    unconfirmed_uuid: str | None = None
    firmware: str | None = None
    type_names: dict[str, str] = msgspec.field(default_factory=dict)


class _HistoryBase(Document):
    boot: str | None
    log_position: int
    vacated: set[PciAddress]


class _History2(_HistoryBase):
    cards: list[_Card2]


class _History3(_HistoryBase):
    cards: list[_Card3]
    log_time: int
    switch_faults: list[SwitchFault]


class _History4(_HistoryBase):
    cards: list[_Card4]
    tenants: set[str]
    log_time: int
    switch_faults: list[SwitchFault]


class _Effect(Document):
    effective: bool
    depends_on: str
    method: str | None


class _Lifecycle(Document):
    decommission: Decommission | None
    verdicts: dict[str, Verdict]
    onboarding: str | None
    test_mdevs: dict[Annotated[str, Meta(pattern=r"^[0-9a-f-]{36}\Z")], PciAddress]


class _Lifecycle3(_Lifecycle):
    fenced_for: str | None
    fenced_cards: set[PciAddress]


class _Base(Document):
    sysroot: str
    withdrawn: bool
    backend: str | None
    gpus: list[_Gpu]
    spec_traits: dict[str, set[str]]


class _SinceVersion2(_Base):
    announced: dict[str, str]
    bindings: dict[PciAddress, Binding]


class _Version1(_Base):
    trees: dict[str, _Tree]


class _Version2(_SinceVersion2):
    trees: dict[str, _Tree]
    lifecycle: _Lifecycle
    history: _History2 = msgspec.field(name="health")


class _SinceVersion3(_SinceVersion2):
    trees: dict[str, _Tree3]
    effects: dict[PciAddress, _Effect]
    lifecycle: _Lifecycle3


class _Version3(_SinceVersion3):
    history: _History3 = msgspec.field(name="health")


class _Version4(_SinceVersion3):
    history: _History4 = msgspec.field(name="health")


def state_file(path: Path, folder: Path | None = None) -> StateFile[State]:
    """`folder` is the state directory, in which older formats have more files."""
    formats: dict[int, type[Document]] = {1: _Version1, 2: _Version2, 3: _Version3, 4: _Version4}
    migrate = functools.partial(_migrate, folder)
    return StateFile(path, State, formats, _PADDING, migrate, State.duplicate)


def _migrate(folder: Path | None, older: Document) -> State:
    state = convert(older, State)
    if not isinstance(older, _Version2 | _Version3):
        return state
    older_files = migration.OlderFiles(folder)
    functions = {gpu.address: gpu.functions for gpu in state.gpus}
    test_parents = set(state.lifecycle.test_mdevs.values())
    cards = []
    stored_cards: Sequence[_Card2 | _Card3] = older.history.cards
    for card, stored in zip(state.history.cards, stored_cards, strict=True):
        card = older_files.merged_into(replace(card, fences=_fences(stored)), state.history.boot)
        card = migration.with_current_use(card)
        has_test_mdev = test_parents.intersection(functions.get(card.address, ()))
        cards.append(migration.with_interrupted_test(card) if has_test_mdev else card)
    state.history = replace(state.history, cards=tuple(cards))
    return state


def _fences(stored: _Card2 | _Card3) -> dict[str, FenceRequest]:
    requests = {BY_COMMAND: stored.by_command, BY_ANNOTATION: stored.by_annotation}
    annotated_as = None
    if isinstance(stored, _Card3):
        requests |= {BY_FINDING: stored.by_finding, **stored.by_work}
        annotated_as = stored.annotated_as
    return {
        source: FenceRequest(
            old.reason, old.since, annotated_as if source == BY_ANNOTATION else None
        )
        for source, old in requests.items()
        if old
    }
