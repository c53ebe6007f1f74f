"""Binds the GPUs that the configuration names, once after each start of the service."""

import functools
import logging

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler
from node_agent.agent.runner import DONE, Requeue
from node_agent.features.vfio import rebinding
from node_agent.features.vfio.settings import VfioOptions
from node_agent.model.pci import PciAddress

LOG = logging.getLogger(__name__)


class BootBinder(Reconciler):
    """Binds each configured GPU. The runner retries: libvirt may start late, or a guest leave."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def start(self) -> None:
        for address in self._agent.settings.of(VfioOptions).bind:
            bind = functools.partial(self._bind, address)
            self._agent.runner.controller(f"{address} is not bound to VFIO yet", bind).wake()

    def _bind(self, address: PciAddress) -> Requeue:
        for change in rebinding.bind_as_configured(self._agent, address).changes:
            LOG.info("%svfio: %s", "Dry run, " if self._agent.dry_run else "", change)
        return DONE
