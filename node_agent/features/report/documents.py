"""The report, whose every section is a list of flat rows."""

from node_agent.documents import Document


class FlavorRow(Document):
    """How many more servers of one flavor could boot, if no other did, and on how many hosts."""

    name: str
    free: int
    hosts: int


class StrandedRow(Document):
    """A card that has room, and that no new server can get."""

    host: str
    pci_address: str | None
    model: str
    reason: str
    message: str


class ProjectRow(Document):
    """How many devices of one type a project has in guests that run, and that are shut off."""

    id: str | None
    type: str
    model: str
    running: int
    stopped: int


class ModelRow(Document):
    """How many cards of a model the fleet has, and how many have had a fault."""

    model: str
    cards: int
    faults: int


class RepeatRow(Document):
    """A slot in which faults keep coming, and whether they point to the `card` or the `slot`."""

    host: str
    pci_address: str
    model: str
    serial: str | None
    faults: int
    suspect: str
    message: str


class Report(Document):
    """The answer of `report`. Faults are counted from `since`."""

    since: str
    flavors: list[FlavorRow]
    stranded: list[StrandedRow]
    projects: list[ProjectRow]
    models: list[ModelRow]
    repeats: list[RepeatRow]
    notes: list[str]
