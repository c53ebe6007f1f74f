"""Runs the agent under oslo.service: signals, reloading and systemd's readiness."""

import contextlib
import importlib
import logging
from collections.abc import Sequence
from typing import Any

from oslo_service import backend

from node_agent import __version__
from node_agent.agent.feature import Feature, build_agent
from node_agent.agent.loop import ReconcileLoop
from node_agent.conf.loader import Configuration, launcher_options
from node_agent.control import rights
from node_agent.host.sysroot import origin_of
from node_agent.model.errors import AgentError
from node_agent.serve import memory, signals
from node_agent.serve.systemd import Systemd
from node_agent.state.instance import Instance
from node_agent.threads import spawn

backend.init_backend(backend.BackendType.THREADING)
# This module's classes depend on the backend, so it is imported after the backend is chosen.
service: Any = importlib.import_module("oslo_service.service")

LOG = logging.getLogger("node_agent.service")


class AgentService(service.ServiceBase):  # type: ignore[misc]
    """Builds the Agent, and starts and stops its loop and its API."""

    def __init__(
        self, configuration: Configuration, features: Sequence[Feature], dry_run: bool
    ) -> None:
        """Check the whole set-up here, where an error can still become an exit status."""
        settings = configuration.settings
        self._configuration = configuration
        self._systemd = Systemd()
        with contextlib.closing(build_agent(settings, features, dry_run=True)) as reader:
            for feature in (each for each in features if each.is_enabled(settings)):
                feature.check_setup(reader)
        self._agent = agent = build_agent(settings, features, dry_run)
        self._loop = ReconcileLoop(agent)
        self._instance = Instance(settings.state_path)
        # A dry run writes no state, so it may run beside the real service.
        if not dry_run:
            origin = origin_of(settings.discovery.sysroot)
            self._instance.take_for_service(origin, rights.lacking(origin))
        with agent.store.update() as state:
            state.withdrawn = False
        self._servers = []
        if settings.api.enabled:
            from node_agent.serve import listeners
            from node_agent.serve.application import Applications

            api = Applications(agent, self._loop, features)
            self._servers = listeners.bind(settings, api.whole, api.probes, local=not dry_run)
        self._systemd.feed_watchdog(self._loop.overdue)

    def start(self) -> None:
        LOG.info("node-agent %s is starting for %s", __version__, self._agent.settings.host)
        self._loop.start()
        for server in self._servers:
            spawn("api", server.serve)

    def wait(self) -> None:
        for reconciler in self._agent.reconcilers:
            reconciler.wait_until_ready()
        self._systemd.notify(b"READY=1")
        signals.wait_for_ever()

    def reset(self) -> None:
        try:
            self._configuration.reload()
        except AgentError as error:
            LOG.error("The configuration stays as it was. %s", error)
        self._agent.settings = settings = self._configuration.settings
        logging.getLogger().setLevel(logging.DEBUG if settings.debug else logging.INFO)
        self._loop.resync()

    def stop(self) -> None:
        self._loop.stop()
        self._instance.release()
        LOG.info("Stopped")


def run(configuration: Configuration, features: Sequence[Feature], dry_run: bool) -> None:
    configuration.set_up_logging()
    agent = AgentService(configuration, features, dry_run)
    memory.start_collecting()  # The entry point disables the collector to speed up imports.
    service.launch(launcher_options(), agent, restart_method="mutate", no_fork=True)
