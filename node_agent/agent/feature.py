"""What a feature declares. service.py lists the features, and the core imports none of them."""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

from node_agent.agent.agent import Agent, Parts
from node_agent.agent.parts import Reconciler, Source
from node_agent.agent.recovery import Recovery
from node_agent.agent.routes import Route
from node_agent.agent.runner import Clock
from node_agent.conf.group import Group
from node_agent.conf.settings import Settings
from node_agent.control.rights import Need
from node_agent.model.pci import PciAddress


class CommandLine(Protocol):
    """The grammar of `node-agent`, or of a command that has actions of its own."""

    def add(
        self, name: str, summary: str, run: Callable[[Any], int], dry_run: bool = False
    ) -> argparse.ArgumentParser:
        """Add a command. `run` gets a cmd.invocation.Invocation, and returns the exit status."""

    def group(self, name: str, summary: str) -> "CommandLine":
        """Add a command that has actions, and return their grammar."""


class Feature:
    """An optional part of the agent. Every method has a default that gives nothing.

    A feature's `__init__.py` has its subclass, and is always imported. So each method imports
    what it needs itself, and a feature that is switched off costs neither time nor memory.
    """

    options: ClassVar[Sequence[type[Group]]] = ()
    commands: ClassVar[Sequence[str]] = ()
    """The names of its commands. `add_commands` is called only if one of them may be meant."""
    conditions: ClassVar[Sequence[str]] = ()
    """The types of the Hypervisor's conditions that it sets."""
    recovers: ClassVar[Sequence[str]] = ()
    """The fence sources of the purposes for which `recover` is called."""
    need: ClassVar[Need | None] = None
    """The rights that the service needs while it is switched on."""

    def is_enabled(self, settings: Settings) -> bool:
        """Whether its source and its reconciler take part. Its routes and commands always do."""
        return True

    def source(self, agent: Agent) -> Source | None:
        return None

    def reconciler(self, agent: Agent) -> Reconciler | None:
        return None

    def routes(self) -> Sequence[Route[Any, Any]]:
        return ()

    def add_commands(self, command_line: CommandLine) -> None:
        pass

    def recover(self, agent: Agent, card: PciAddress) -> None:
        """Acquire a card whose task was cut short, and finish or undo that task.

        It is called even while the feature is switched off, since a command may have begun it.
        """

    def check_setup(self, agent: Agent) -> None:
        """Raise for whatever must keep the service from starting. The agent writes nothing."""


def build_agent(
    settings: Settings,
    features: Sequence[Feature],
    dry_run: bool,
    publishes: bool = True,
    clock: Clock = time,
) -> Agent:
    """Return the agent with those of the features that the settings switch on."""
    enabled = [feature for feature in features if feature.is_enabled(settings)]
    recoveries = {source: feature.recover for feature in features for source in feature.recovers}
    recovery = functools.partial(Recovery, recoveries=recoveries)
    sources: list[Callable[[Agent], Source | None]] = [feature.source for feature in enabled]
    if needs := [feature.need for feature in enabled if feature.need]:
        from node_agent.agent.needs import NeedsSource

        sources.append(functools.partial(NeedsSource, needs=needs))
    parts = Parts(
        sources=sources,
        reconcilers=[recovery, *(feature.reconciler for feature in enabled)],
        conditions=[name for feature in features for name in feature.conditions],
    )
    return Agent(settings, parts, dry_run, publishes, clock)
