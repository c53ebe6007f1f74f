"""Binds the GPUs that the configuration names, once after each start of the service."""

import logging
import time

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler
from node_agent.features.vfio import binding
from node_agent.features.vfio.settings import VfioOptions
from node_agent.model.errors import AgentError
from node_agent.model.pci import PciAddress
from node_agent.threads import spawn

LOG = logging.getLogger(__name__)

_FIRST_PAUSE = 1.0


class BootBinder(Reconciler):
    """Binds the configured GPUs, and retries, since libvirt may start late or a guest leave."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def start(self) -> None:
        spawn("vfio", self._bind_all)

    def _bind_all(self) -> None:
        problems = dict.fromkeys(self._agent.settings.of(VfioOptions).bind, "")
        pause = _FIRST_PAUSE
        while problems := {
            address: problem
            for address, logged in problems.items()
            if (problem := self._bind(address, logged))
        }:
            time.sleep(pause)
            pause = min(2 * pause, self._agent.settings.discovery.interval)

    def _bind(self, address: PciAddress, logged: str) -> str | None:
        """Try to bind one GPU. Return the problem, or None on success."""
        try:
            changes = binding.bind(self._agent, address, at_boot=True).changes
        except AgentError as error:
            problem = str(error)
        else:
            for each in changes:
                LOG.info("%svfio: %s", "Dry run, " if self._agent.dry_run else "", each)
            return None
        if problem != logged:
            LOG.warning("%s is not bound to VFIO yet. %s", address, problem)
        return problem
