"""The content of state.json: the State that the agent works with, and its stored form.

The stored form names every field, so that no change to the model changes the format by accident.
A field has a default only if an earlier version of the format lacks it.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from node_agent.documents import Document
from node_agent.model.binding import Binding
from node_agent.model.gpu import Health
from node_agent.model.health import Effect
from node_agent.model.history import FenceRequest, History, Lasts, SwitchFault
from node_agent.model.lifecycle import Decommission, Lifecycle
from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.provider import TreeLedger
from node_agent.model.snapshot import SeenGpu
from node_agent.model.use import ProviderMark, Stage
from node_agent.state.files import StateFile

FORMAT_VERSION = 3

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
    by_command: FenceRequest | None
    by_annotation: FenceRequest | None


class _Card2(_CardBase):
    faults: list[_Fault]


class _Use(Document):
    stage: Stage
    since: float
    guests: list[str]
    boot: str | None
    note: str | None
    idle_as: ProviderMark | None
    is_vouched_for: bool


class _Card3(_CardBase):
    faults: list[_Fault3]
    annotated_as: PciAddress | None
    by_finding: FenceRequest | None
    upstream: list[str]
    by_work: dict[str, FenceRequest]
    use: _Use | None
    tag: str | None
    slot: str | None
    uuid: str | None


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


class _Version3(_SinceVersion2):
    trees: dict[str, _Tree3]
    effects: dict[PciAddress, _Effect]
    lifecycle: _Lifecycle3
    history: _History3 = msgspec.field(name="health")


def state_file(path: Path) -> StateFile[State]:
    return StateFile(path, State, {1: _Version1, 2: _Version2, 3: _Version3}, _PADDING)
