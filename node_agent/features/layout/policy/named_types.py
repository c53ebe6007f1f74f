"""Lists the vGPU types that a file's layouts name, so that their flavors can be made beforehand."""

import contextlib
from collections.abc import Iterable

from node_agent.features.layout.model import Layout, Record
from node_agent.features.layout.policy import selection, vgpu_types
from node_agent.model.errors import AgentError
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import one_line
from node_agent.status import LayoutType

_MOST = 64
"""A vendor's file names hundreds, which would swell every host's status."""


def of_host(layouts: Iterable[Layout], record: Record, snapshot: Snapshot) -> list[LayoutType]:
    found: dict[tuple[str, str | None], LayoutType] = {}
    for layout in layouts:
        for gpu in snapshot.host.gpus:
            kinds = vgpu_types.merge(record.of(gpu).kinds, vgpu_types.shown_by(gpu))
            with contextlib.suppress(AgentError):  # The entry does not fit this card.
                entry = selection.entry_for(layout, gpu, snapshot)
                for want in vgpu_types.resolve(entry.shape.vgpus or {} if entry else {}, kinds):
                    kind = want.kind if want.kind and want.kind.label != want.kind.id else None
                    name = one_line(want.name)
                    new = (
                        LayoutType(name, [], kind.id, kind.label) if kind else LayoutType(name, [])
                    )
                    cards = found.setdefault((name, new.id), new).pci_addresses
                    if str(gpu.address) not in cards:
                        cards.append(str(gpu.address))
    return list(found.values())[:_MOST]
