"""layout.json, which remembers what each card had, with restart.json and orders.json."""

from node_agent.documents import Document
from node_agent.features.layout.model import Record, Restart, RestartStage
from node_agent.features.layout.settings import RESTART_FILE
from node_agent.model.order import Order, Orders
from node_agent.model.pci import PciAddress, PciId
from node_agent.state.record_file import RecordFile

FILE = "layout.json"


class StoredShape(Document):
    """The stored form of a Shape."""

    passthrough: bool
    vfs: int | None
    mig: dict[str, int] | None
    mig_off: bool
    vgpus: dict[str, int | None] | None


class StoredVgpu(Document):
    """The stored form of a Vgpu."""

    function: PciAddress
    type: str | None
    uuid: str | None


class _Kind(Document):
    id: str
    label: str
    limit: int | None
    memory_mib: int | None
    profile_id: int | None
    per_instance: int | None


class _Profile(Document):
    id: int
    name: str
    starts: list[int]
    size: int
    limit: int


class _FormerOffer(Document):
    types: list[str]
    classes: list[str]


class _Card(Document):
    id: PciId
    shape: StoredShape | None
    vgpus: list[StoredVgpu]
    changed_at: float | None
    kinds: list[_Kind]
    knows_all_kinds: bool
    profiles: list[_Profile]
    vfs: int = 0
    awaits_nova: _FormerOffer | None = None
    order: Order | None = None
    declined: float | None = None


class _Record(Document):
    label: str | None
    cards: dict[PciAddress, _Card]


class _Restart(Document):
    stage: RestartStage
    since: float
    message: str
    root: str | None
    path: str
    text: str
    earlier_text: str | None
    log_size: int
    in_the_way: list[str]


def restart_file(folder: str) -> RecordFile[Restart]:
    return RecordFile(folder, RESTART_FILE, Restart, {1: _Restart})


class _Orders(Document):
    orders: list[Order]


def orders_file(folder: str) -> RecordFile[Orders]:
    """It takes the place of the shapes annotation on a host without Kubernetes."""
    return RecordFile(folder, "orders.json", Orders, {1: _Orders})


def record_file(folder: str) -> RecordFile[Record]:
    """Version 1 also had the change under way, which the state's migration takes from it."""
    return RecordFile(folder, FILE, Record, {1: _Record, 2: _Record})
