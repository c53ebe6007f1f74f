"""Runs the agent under oslo.service: signals, reloading and systemd's readiness."""

import gc
import importlib
import logging
from typing import Any

from oslo_config import cfg
from oslo_log import log
from oslo_service import backend

from node_agent import __version__
from node_agent.agent.loop import Watch
from node_agent.conf import loader
from node_agent.model.errors import AgentError, BadInput
from node_agent.serve import signals, watchdog

backend.init_backend(backend.BackendType.THREADING)
# Its classes depend on the backend, so it can be imported only now.
service: Any = importlib.import_module("oslo_service.service")

LOG = logging.getLogger(__name__)


class AgentService(service.ServiceBase):  # type: ignore[misc]
    def __init__(self, conf: cfg.ConfigOpts, sources: loader.Sources, dry_run: bool) -> None:
        self._conf = conf
        self._sources = sources
        self._watch = _assemble(conf, dry_run)
        watchdog.feed(self._watch.overdue)

    def start(self) -> None:
        LOG.info("node-agent %s is starting for %s", __version__, self._conf.host)
        self._watch.start()

    def wait(self) -> None:
        signals.wait_for_ever()

    def reset(self) -> None:
        if problem := self._reload():
            LOG.error("The configuration stays as it was. %s", problem)
        logging.getLogger().setLevel(logging.DEBUG if self._conf.debug else logging.INFO)
        self._watch.resync()

    def stop(self) -> None:
        self._watch.stop()
        LOG.info("Stopped")

    def _reload(self) -> str | None:
        try:
            loader.reload_mutable(self._conf, self._sources)
        except AgentError as error:
            return str(error)
        return None


def _assemble(conf: cfg.ConfigOpts, dry_run: bool) -> Watch:
    """A part that is switched off is not imported."""
    if conf.kubelet.plugins:
        from node_agent.features.kubelet import offer

        offer.check_configuration(conf)
    watch, keeper = Watch(conf, dry_run), None
    if conf.kubernetes.enabled and conf.lifecycle.enabled and not dry_run:
        from node_agent.features.lifecycle.controller import Controller

        watch.companions.append(
            Controller(conf, watch.store, watch.observed, lambda: watch.snapshot)
        )
    if conf.fabric.enabled:
        from node_agent.features.fabric.controller import FabricController

        keeper = FabricController(
            conf, watch.observed.fabric, watch.metrics, watch.log.change, dry_run
        )
        watch.companions.append(keeper)
    if watch.sensors.pods and not dry_run:
        from node_agent.features.kubelet.allocator import DeviceAllocator
        from node_agent.features.kubelet.plugins import Plugins

        on_allocation = watch.sensors.pods.expect_change
        allocator = DeviceAllocator(
            conf, keeper, watch.observed.fabric, on_allocation, lambda: bool(watch.snapshot)
        )
        watch.companions.append(Plugins(conf, allocator, watch.metrics))
    if conf.api.enabled:
        from node_agent.serve import application

        application.start(conf, watch, keeper, dry_run)
    return watch


def run(conf: cfg.ConfigOpts, sources: loader.Sources, dry_run: bool) -> None:
    _set_up_logging(conf)
    agent = AgentService(conf, sources, dry_run)
    gc.collect()
    gc.enable()  # It is off while a command starts.
    # oslo.service ends the process when its own reload fails, so it gets no files to reload.
    launcher_conf = cfg.ConfigOpts()
    launcher_conf([], default_config_files=[], default_config_dirs=[])
    service.launch(launcher_conf, agent, restart_method="mutate", no_fork=True)


def _set_up_logging(conf: cfg.ConfigOpts) -> None:
    try:
        log.setup(conf, "node-agent", __version__, fix_eventlet=False)
    except (OSError, ValueError, log.LogConfigError) as error:
        cause = f"Cannot set up logging: {error}"
        raise BadInput("BadConfiguration", cause, "Check the log options in [DEFAULT].") from None
