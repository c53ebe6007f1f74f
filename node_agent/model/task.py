"""Why a card is changed, and the record of a change that has not ended."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


class Impact(enum.StrEnum):
    """What a change does to a card. policy/usage.py has the rules for each."""

    TEST = "test"
    """It tries the card out, and leaves it as it was."""
    TIDY = "tidy"
    """It removes only what the agent has left behind, and what no guest has."""
    SET_UP = "setUp"
    """It adds something, and takes nothing away."""
    RESTORE = "restore"
    """It gives the card back what it had before a reboot, and takes nothing away."""
    MAKE_ROOM = "makeRoom"
    """It is the same as RESTORE, but first takes away something that no guest has."""
    RESHAPE = "reshape"
    """It takes away vGPUs, VFs, MIG instances or a driver."""
    RESET = "reset"
    """It resets the card, which can disturb the cards that are linked to it."""
    RETIRE = "retire"
    """It clears the card because the whole host is leaving."""


class Reach(enum.Enum):
    """How much a change disturbs."""

    FREE_PARTS = enum.auto()
    """Only vGPUs that nobody has. The card's other vGPUs keep running."""
    CARD = enum.auto()
    """The whole card, which stays on its driver."""
    DRIVER = enum.auto()
    """The whole card, which leaves its driver, so that nothing may have it open."""
    GROUP = enum.auto()
    """Every member of the card's IOMMU group, each of which leaves its driver."""


@dataclass(frozen=True, slots=True)
class Purpose:
    """Why a card is acquired. A feature declares it beside the steps that it takes."""

    name: str
    """A noun, such as `cleaning`. It is the kind of the task's events in the history."""
    fence_source: str
    """Purposes that have the same source continue each other's unfinished tasks."""
    fence_reason: str
    impact: Impact
    reach: Reach
    outlasts_reboot: bool = False
    """Whether a card that is left half changed is still so after a reboot."""


class TaskStage(enum.StrEnum):
    """How far a task has come."""

    FENCED = "fenced"
    """The card is fenced, and has not been touched."""
    CHANGING = "changing"
    """The steps have begun."""
    INTERRUPTED = "interrupted"
    """The steps were cut short. The recovery finishes or undoes them."""
    FAILED = "failed"
    """The steps have left the card half changed. It waits for another attempt or for a person."""
    RELEASING = "releasing"
    """The fence is lifted, and Placement may not have heard of that."""


@dataclass(frozen=True, slots=True)
class TaskRecord:
    """A task that has not ended. It is saved before each stage begins."""

    name: str
    impact: Impact
    stage: TaskStage
    reason: str
    """The fence's reason. After a failure, it says what went wrong."""
    since: float
    boot: str | None
    """The boot that it belongs to. It is None if a reboot does not end it."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What its feature needs in order to finish or undo it, as JSON."""

    @property
    def is_fence(self) -> bool:
        """Whether it keeps the card out of scheduling. A host that is leaving offers none."""
        return self.stage is not TaskStage.RELEASING and self.impact is not Impact.RETIRE

    @property
    def is_under_way(self) -> bool:
        return self.stage in (TaskStage.FENCED, TaskStage.CHANGING)

    @property
    def changes_shape(self) -> bool:
        return self.impact in (Impact.RESHAPE, Impact.SET_UP)

    @property
    def has_touched_card(self) -> bool:
        return self.stage in (TaskStage.CHANGING, TaskStage.INTERRUPTED, TaskStage.FAILED)

    def is_ended_by_reboot(self, boot: str | None) -> bool:
        return self.boot is not None and boot is not None and self.boot != boot


@dataclass(frozen=True, slots=True)
class TaskEvent:
    """An attempt on a card, for its history."""

    kind: str
    message: str
    lines: tuple[str, ...] = ()
