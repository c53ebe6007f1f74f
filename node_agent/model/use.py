"""The record of a card's use by tenants, which says whether it must be cleaned."""

import enum
from dataclasses import dataclass, replace
from typing import Self

from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider


class Stage(enum.StrEnum):
    """Where a card stands between one cleaning and the next."""

    CLEAN = "clean"
    UNKNOWN = "unknown"
    """It was on offer before cleaning was switched on, and stays so until its turn comes."""
    SHARED = "shared"
    """Tenants share it as vGPUs or VFs, so it must be cleaned before it is offered whole."""
    ALLOCATED = "allocated"
    """It has an allocation, and no guest has been seen yet."""
    IN_USE = "inUse"
    LEFT = "left"
    """Its guest has gone, and an allocation remains."""
    WAITING = "waiting"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class ProviderMark:
    """A provider as it was at one moment. Any allocation since has raised its generation."""

    uuid: str
    generation: int
    traits: frozenset[str]
    reserved: int

    def lost(self) -> Self:
        """Return the mark of a provider that was deleted. One of the same UUID is another."""
        return replace(self, uuid="")

    @classmethod
    def of(cls, provider: Provider) -> Self:
        reserved = sum(each.reserved for each in provider.inventories.values())
        return cls(provider.uuid, provider.generation, provider.traits, reserved)


@dataclass(frozen=True, slots=True)
class Use:
    """What has happened to one card since it was last clean."""

    stage: Stage = Stage.CLEAN
    since: float = 0.0
    """When this stage began."""
    guests: tuple[str, ...] = ()
    """The ids of the last guests that have had it."""
    boot: str | None = None
    """The last boot in which a tenant may have had it."""
    note: str | None = None
    """Why its cleaning has failed, or cannot begin."""
    idle_as: ProviderMark | None = None
    """Its provider when that was last known to have no allocation."""
    is_vouched_for: bool = False
    """Whether a person has released it, so that its provider counts as clean when next read."""
    is_backlog: bool = False
    """Whether it was UNKNOWN, and now takes one of the few places for cleaning such cards."""
    failures: int = 0
    """How many cleanings in a row have failed."""
    retry_at: float | None = None
    """When a failed cleaning is tried again. It is None if the card waits for a person."""

    @property
    def is_dirty(self) -> bool:
        """Whether it must not reach another tenant."""
        return self.stage not in (Stage.CLEAN, Stage.UNKNOWN, Stage.SHARED)

    @property
    def awaits_cleaning(self) -> bool:
        """Whether it is dirty, and only the cleaning is outstanding."""
        return self.stage in (Stage.WAITING, Stage.FAILED)


@dataclass(frozen=True, slots=True)
class Cleaner:
    """The cards that are to be cleaned after each tenant."""

    cards: frozenset[PciAddress]
    is_running: bool
