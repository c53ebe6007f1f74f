"""The Hypervisor's fence annotation: a JSON object from PCI address to reason."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from node_agent.model.history import REASON_LIMIT
from node_agent.model.hypervisor import FENCE_ANNOTATION
from node_agent.model.pci import PciAddress
from node_agent.model.text import listed, one_line


@dataclass(frozen=True, slots=True)
class Annotation:
    """The fences that the annotation asks for, as reasons by address."""

    requests: dict[PciAddress, str]
    problem: str | None = None
    """Why it is malformed. It then adds fences but lifts none: a typo must not free a bad GPU."""

    def adding(self, requests: Mapping[PciAddress, str]) -> "Annotation":
        return Annotation({**self.requests, **requests}, self.problem)


def parse(text: str | None) -> Annotation:
    try:
        document = json.loads(text) if text and text.strip() else {}
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        return Annotation({}, _problem("is not a JSON object"))
    requests, wrong = {}, []
    for key, reason in document.items():
        try:
            address = PciAddress.parse_typed(key)
        except ValueError:
            wrong.append(repr(one_line(key, 40)))
            continue
        words = reason if isinstance(reason, str) else json.dumps(reason)
        requests[address] = one_line(words, REASON_LIMIT) or "no reason given"
    if wrong:
        return Annotation(requests, _problem(f"has {listed(wrong)} in place of a PCI address"))
    return Annotation(requests)


def _problem(cause: str) -> str:
    return (
        f"The annotation {FENCE_ANNOTATION} {cause}, so it lifts no fence. Write it as "
        '{"0000:84:00.0": "reason"}.'
    )
