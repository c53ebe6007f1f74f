"""What a feature declares. service.py lists the features, and the core imports none of them."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler, Source
from node_agent.agent.routes import Route
from node_agent.conf.group import Group
from node_agent.conf.settings import Settings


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

    A feature's `__init__.py` has its one subclass, and is always imported. So each method imports
    what it needs itself, and a feature that is switched off costs neither time nor memory.
    """

    options: ClassVar[Sequence[type[Group]]] = ()
    commands: ClassVar[Sequence[str]] = ()
    """The names of its commands. `add_commands` is called only if one of them may be meant."""
    conditions: ClassVar[Sequence[str]] = ()
    """The types of the Hypervisor's conditions that it sets."""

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

    def check_setup(self, agent: Agent) -> None:
        """Raise for whatever must keep the service from starting. The agent writes nothing."""


def build_agent(settings: Settings, features: Sequence[Feature], dry_run: bool) -> Agent:
    """Return the agent with those of the features that the settings switch on."""
    enabled = [each for each in features if each.is_enabled(settings)]
    return Agent(
        settings,
        dry_run,
        sources=[each.source for each in enabled],
        reconcilers=[each.reconciler for each in enabled],
        conditions=[name for each in features for name in each.conditions],
    )
