"""Counts the GPUs that each project holds."""

from collections import Counter
from collections.abc import Iterable

from node_agent.documents import SparseDocument, parse
from node_agent.features.fleet.model import VF, WHOLE, FleetHost, Kind
from node_agent.features.fleet.status_documents import NeedStatus
from node_agent.features.report.documents import ProjectRow
from node_agent.model.plain_json import Json
from node_agent.model.text import one_line


class _Guest(SparseDocument):
    running: bool
    needs: tuple[NeedStatus, ...] = ()
    project_id: str | None = None


class Holders:
    """The devices of the guests of the hosts so far."""

    def __init__(self) -> None:
        self._devices = Counter[tuple[str | None, Kind, str, bool]]()

    def add(self, details: Json) -> None:
        """Count a host by its `status.gpu`. A malformed one raises, and adds nothing."""
        for guest in parse((details.get("mobility") or {}).get("guests") or [], list[_Guest]):
            for need in guest.needs:
                kind = Kind(need.form, need.card, need.type or "")
                self._devices[guest.project_id, kind, need.model, guest.running] += 1

    def rows(self, hosts: Iterable[FleetHost]) -> list[ProjectRow]:
        """The hosts give the types their names."""
        cards = {id(card): card for host in hosts for card in host.cards or ()}.values()
        labels = {s.kind: s.offer.label for card in cards for s in card.slots if s.offer.label}
        rows: dict[tuple[str, str, str], ProjectRow] = {}
        for (project, kind, model, is_running), count in self._devices.items():
            name = one_line(_type_name(kind, model, labels.get(kind)))
            new = ProjectRow(
                one_line(project, 255) if project else None, name, one_line(model), 0, 0
            )
            row = rows.setdefault((new.id or "", new.model, new.type), new)
            if is_running:
                row.running += count
            else:
                row.stopped += count
        return [rows[key] for key in sorted(rows)]


def _type_name(kind: Kind, model: str, label: str | None) -> str:
    """Return the type as `reslice` takes it: a vGPU type, or the model for a whole card."""
    short_model = model.partition(" ")[2] or model
    if kind.form == WHOLE:
        return short_model
    if kind.form == VF:
        return f"{short_model} VF"
    return (label or kind.type).rpartition(" ")[2]
