"""What NVIDIA's driver does with a card's MIG mode and instances, whichever program asks."""

import enum
from collections.abc import Callable

from lab.nvidia.cards import Card, Instance, MigProfile


class Status(enum.IntEnum):
    """NVML's errors."""

    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NOT_FOUND = 6
    IN_USE = 19
    INSUFFICIENT_RESOURCES = 23

    @property
    def text(self) -> str:
        if self is Status.IN_USE:
            return "In use by another client"
        return self.name.replace("_", " ").title()


class Failure(Exception):
    def __init__(self, status: Status) -> None:
        super().__init__(status.text)
        self.status = status


class Mig:
    def __init__(self, card: Card, has_fault: Callable[[str], bool]) -> None:
        self.card = card
        self._has_fault = has_fault

    def require_support(self) -> None:
        if not self.card.model.profiles:
            raise Failure(Status.NOT_SUPPORTED)

    def set_mode(self, on: bool) -> bool:
        """Return whether the mode has taken effect. Otherwise it is pending."""
        card = self.card
        is_open = self._has_fault("in-use")
        self.require_support()
        if card.vfs or card.instances:
            raise Failure(Status.IN_USE)
        card.pending = on
        if not (card.model.needs_reset or is_open):
            card.mig = on
        return card.mig == on

    def profile(self, name_or_id: str) -> MigProfile:
        for profile in self.card.model.profiles:
            if name_or_id in (str(profile.id), profile.name):
                return profile
        raise Failure(Status.INVALID_ARGUMENT)

    def create(self, profile: MigProfile, start: int | None) -> int:
        """Return the new instance's id. Without a start, the card is filled from its far end."""
        if start is not None and self._has_fault("no-starts"):
            raise Failure(Status.INVALID_ARGUMENT)
        starts = [free for free in self.card.free_starts(profile) if start in (None, free)]
        if not starts:
            raise Failure(Status.INSUFFICIENT_RESOURCES)
        number = max(self.card.instances, default=0) + 1
        self.card.instances[number] = Instance(profile, starts[-1])
        return number

    def destroy(self, number: int) -> None:
        instance = self.card.instances[number]
        carried = map(self.card.model.profile_of, self.card.vgpus.values())
        if instance.compute or instance.profile in carried:
            raise Failure(Status.IN_USE)
        del self.card.instances[number]

    def create_compute(self, number: int, slices: int) -> int:
        instance = self.card.instances[number]
        if slices > instance.spare_slices:
            raise Failure(Status.INSUFFICIENT_RESOURCES)
        index = max(instance.compute, default=-1) + 1
        instance.compute[index] = slices
        return index

    def destroy_compute(self, number: int, index: int) -> None:
        if self.card.instances[number].process:
            raise Failure(Status.IN_USE)
        del self.card.instances[number].compute[index]
