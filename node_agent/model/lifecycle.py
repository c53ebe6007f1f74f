"""Onboarding checks, and how far the host has come in its lifecycle."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider


class Result(enum.StrEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIP = "skip"


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    device: PciAddress | None
    result: Result
    message: str
    """A failure's ends with the remedy."""


class Decommission(enum.StrEnum):
    STARTED = "started"
    DONE = "done"


@dataclass(slots=True)
class Lifecycle:
    decommission: Decommission | None = None
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """The operations' last results, by the condition that shows them."""
    onboarding: str | None = None
    """The operator's onboarding that needs no further answer."""
    test_mdevs: dict[str, PciAddress] = field(default_factory=dict)
    """Their parents, by UUID."""


@dataclass(frozen=True, slots=True)
class TreeFacts:
    """This host's providers, as they were just read."""

    name: str
    root: Provider | None = None
    children: tuple[Provider, ...] = ()
    allocations: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """For the providers of GPUs, by UUID: how much each consumer has."""
