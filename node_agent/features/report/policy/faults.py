"""Counts the cards that have had faults, and finds the slots and cards that keep failing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from node_agent.documents import SparseDocument, parse
from node_agent.features.fleet.model import FleetHost
from node_agent.features.report.documents import ModelRow, RepeatRow
from node_agent.model.plain_json import Json
from node_agent.model.text import one_line
from node_agent.status import CardFaults, SuspectStatus

_DECIDED = ("card", "slot")


class _History(SparseDocument):
    faults: tuple[CardFaults, ...] = ()
    suspects: tuple[SuspectStatus, ...] = ()


class Faults:
    """The faults of the hosts so far, from some time on."""

    def __init__(self, since: float) -> None:
        self._since = since
        self._cards = Counter[str]()
        self._repeats: list[RepeatRow] = []
        self.without_history: list[str] = []

    def add(self, host: str, details: Json) -> None:
        """Count a host by its `status.gpu`. A malformed one raises, and adds nothing."""
        if "history" not in details:
            self.without_history += [host] if details.get("count") else []
            return
        history = parse(details["history"], _History)
        recent = [card for card in history.faults if card.is_faulty or self._count(card)]
        self._cards.update({card.card: one_line(card.model) for card in recent}.values())
        self._repeats += self._repeats_of(host, recent, history.suspects)

    def models(self, hosts: Iterable[FleetHost]) -> list[ModelRow]:
        """A card that has since been replaced counts among the faults too."""
        cards = Counter(card.model for host in hosts for card in host.cards or ())
        return [
            ModelRow(name, cards[name], self._cards[name]) for name in sorted(cards | self._cards)
        ]

    def repeats(self) -> list[RepeatRow]:
        return sorted(self._repeats, key=lambda row: (-row.faults, row.host, row.pci_address))

    def _count(self, card: CardFaults) -> int:
        return sum(time >= self._since for time in card.times)

    def _repeats_of(
        self, host: str, cards: list[CardFaults], suspects: Sequence[SuspectStatus]
    ) -> Iterator[RepeatRow]:
        for slot in dict.fromkeys(card.slot for card in cards):
            in_slot = [card for card in cards if card.slot == slot]
            last = max(in_slot, key=lambda card: card.times)
            count = sum(map(self._count, in_slot))
            unknown = SuspectStatus(
                last.pci_address,
                "undecided",
                "No card has broken down here, or the slot is empty now.",
            )
            suspect = next((s for s in suspects if s.pci_address == last.pci_address), unknown)
            if count > 1 or (count and suspect.suspect in _DECIDED):
                yield RepeatRow(
                    host,
                    one_line(last.pci_address),
                    one_line(last.model),
                    one_line(last.serial) if last.serial else None,
                    count,
                    one_line(suspect.suspect),
                    one_line(suspect.message),
                )
