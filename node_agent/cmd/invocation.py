"""One run of a command: its arguments, its settings and its access to an Agent."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes, Failure
from node_agent.agent.feature import Feature, build_agent
from node_agent.agent.routes import Arguments, Route
from node_agent.cmd import output
from node_agent.conf.loader import Configuration, Origin
from node_agent.conf.settings import Settings
from node_agent.documents import Document, to_json
from node_agent.host.sysroot import origin_of
from node_agent.model.errors import BadInput
from node_agent.state.instance import Instance

if TYPE_CHECKING:
    from node_agent.cmd.remote import RemoteHost
    from node_agent.objects.source import Objects

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}

A = TypeVar("A", bound=Arguments)
R = TypeVar("R", bound=Document)


def not_empty(text: str) -> str:
    """Reject an empty argument, so that an unset shell variable cannot select the live host."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def add_kubeconfig(command: argparse.ArgumentParser) -> None:
    text = "by default [kubernetes] kubeconfig, or else the one that kubectl uses"
    command.add_argument("--kubeconfig", metavar="FILE", type=not_empty, help=text)


def add_force(command: argparse.ArgumentParser) -> None:
    """Let a command that changes a card go ahead where no fence can hold."""
    text = "go ahead even where no fence can keep Nova from scheduling onto the GPU"
    command.add_argument("--force", action="store_true", help=text)


def add_host(command: argparse.ArgumentParser) -> None:
    """Let a command about one host be run from anywhere."""
    text = "go through that host's Hypervisor, from anywhere"
    command.add_argument("--host", metavar="NAME", type=not_empty, help=text)
    add_kubeconfig(command)


def add_saved_fleet(command: argparse.ArgumentParser) -> None:
    """Let a command read saved objects instead of the cluster."""
    command.add_argument(
        "--fleet",
        metavar="FOLDER|FILE",
        type=not_empty,
        help="read this instead of the cluster: a folder with each host's `node-agent status`, or "
        "the output of `kubectl get hypervisors,evictions,leases -o json`",
    )
    command.add_argument(
        "--max-age",
        metavar="TIME",
        type=duration,
        help="the age from which a saved status counts as a silent host's; 1h by default",
    )


def duration(text: str) -> float:
    """Parse a length of time, such as 90m or 7d, into seconds."""
    found = re.fullmatch(r"\s*([0-9]{1,6})\s*([smhdw])\s*", text.lower())
    if not found:
        raise argparse.ArgumentTypeError("it must be a number with s, m, h, d or w, such as 7d")
    return float(int(found[1]) * _SECONDS[found[2]])


class Invocation:
    """The context that a command's function receives. It closes the agents that it creates."""

    def __init__(self, arguments: argparse.Namespace, features: Sequence[Feature]) -> None:
        self.arguments = arguments
        self.features = features
        self._open = contextlib.ExitStack()

    def configuration(self, publishes: bool = False) -> Configuration:
        given = self.arguments
        groups = [group for each in self.features for group in each.options]
        return Configuration(
            Origin(
                given.config_file,
                given.config_dir,
                given.sysroot,
                bool(given.debug),
                given.log_file,
                publishes,
                groups,
            )
        )

    @cached_property
    def settings(self) -> Settings:
        return self.configuration().settings

    @cached_property
    def remote_settings(self) -> Settings:
        """The settings for asking about other hosts. Without a kubeconfig, kubectl's is used."""
        options = self.settings.kubernetes
        # As with kubectl, a KUBECONFIG that names no real file never leads to another cluster.
        listed = [each for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
        usual = [] if listed or in_pod else [os.path.expanduser("~/.kube/config")]
        found = next(iter([*filter(os.path.exists, listed + usual), *listed]), None)
        path = self.arguments.kubeconfig or options.kubeconfig or found
        return replace(self.settings, kubernetes=replace(options, kubeconfig=path))

    def remote_host(self) -> "contextlib.AbstractContextManager[RemoteHost]":
        """Read what the host that --host names has published."""
        from node_agent.cmd import remote

        objects = self.objects()
        try:
            return remote.host_named(objects, self.arguments.host)
        finally:
            output.print_warnings(objects.notes)

    @property
    def is_about_other_host(self) -> bool:
        if self.arguments.fleet and not self.arguments.host:
            raise BadInput("BadArguments", "--fleet needs a host here", "Add --host NAME.")
        return bool(self.arguments.host)

    def objects(self) -> "Objects":
        """Return the fleet's objects, from the cluster or from what --fleet names."""
        from node_agent.objects.source import MAX_AGE, Objects, Saved

        given = self.arguments
        max_age = MAX_AGE if given.max_age is None else given.max_age
        return Objects(self.remote_settings, Saved(given.fleet, max_age) if given.fleet else None)

    @contextlib.contextmanager
    def showing_progress(self, agent: Agent, start: str) -> Iterator[None]:
        """Show each change on the terminal as it is made, until the block ends."""
        with output.Progress() as progress, agent.changes.listening(progress.say):
            progress.say(start)
            yield

    def agent(self, dry_run: bool = True, settings: Settings | None = None) -> Agent:
        """Return an agent in this process. By default it can change nothing."""
        agent = build_agent(settings or self.settings, self.features, dry_run)
        return self._open.enter_context(contextlib.closing(agent))

    def writer(self, publishes: bool) -> Agent:
        """Return an agent in this process that honours --dry-run, under the instance lock.

        If a service or a slow command keeps that lock, the agent proceeds without it. The
        short-lived locks on the state, Placement and the devices make that safe.
        """
        settings = self.configuration(publishes).settings if publishes else self.settings
        instance = Instance(settings.state_path)
        self._open.callback(instance.release)
        agent = build_agent(settings, self.features, self.arguments.dry_run, publishes)
        self._open.callback(agent.close)
        if publishes:
            _ = agent.publishing  # This rejects bad credentials before anything is written.
        if not agent.dry_run:
            instance.take()
        return agent

    def perform(self, route: Route[A, R], arguments: A, publishes: bool = True) -> R:
        """Have the running service carry out an operation, or else do it in this process."""
        running = None if self.arguments.dry_run else Instance(self.settings.state_path).service()
        if running and running.sysroot == origin_of(self.settings.discovery.sysroot):
            from node_agent.cmd.service_client import ServiceClient

            service = ServiceClient(self.settings.api_socket, running.pid)
            if service.is_answering():
                return service.call(route, arguments)
        return route.run(self.writer(publishes), arguments)

    @property
    def wants_table(self) -> bool:
        """Whether the output is text and tables, rather than JSON or YAML."""
        return self.arguments.format in (None, "table")

    def show(self, document: object, default_format: str = "json") -> None:
        """Print a document as JSON or YAML, as --format says."""
        chosen = default_format if self.wants_table else self.arguments.format
        if chosen == "yaml":
            output.print_yaml([to_json(document)])
        else:
            print(json.dumps(to_json(document), indent=2))

    def report(
        self, result: Changes, summary: str | None = None, nothing: str | None = None
    ) -> int:
        """Print an operation's changes, warnings and errors, and return the exit status."""
        if self.wants_table:
            lines = [*result.changes, *filter(None, [summary])]
            output.print_changes(lines, result.dry_run, None if result.errors else nothing)
        else:
            self.show(result)
        sys.stdout.flush()
        output.print_warnings(result.warnings)
        return self.report_errors(result.errors)

    def report_errors(self, errors: Sequence[Failure]) -> int:
        """Print the errors, and return the exit status of the worst."""
        for failure in errors:
            print(f"error: {failure.message}", file=sys.stderr)
        return max((failure.exit_status for failure in errors), default=0)

    def close(self) -> None:
        self._open.close()
