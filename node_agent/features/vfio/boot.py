"""Binds the GPUs that the configuration names, once after each start of the service."""

import logging
import time

from oslo_config import cfg

from node_agent.features.vfio import binding
from node_agent.model.errors import AgentError

LOG = logging.getLogger(__name__)

_FIRST_PAUSE = 1.0


def bind_all(conf: cfg.ConfigOpts, dry_run: bool) -> None:
    """Keeps trying, since libvirt may come up later than the agent, and a guest may leave."""
    pending: dict[str, str | None] = dict.fromkeys(conf.vfio.bind)
    pause = _FIRST_PAUSE
    while pending:
        for address, last_problem in list(pending.items()):
            try:
                changes = binding.bind(conf, address, dry_run, at_boot=True).changes
            except AgentError as error:
                pending[address] = str(error)
            else:
                del pending[address]
                for each in changes:
                    LOG.info("%svfio: %s", "Dry run, " * dry_run, each)
            if (problem := pending.get(address)) not in (None, last_problem):
                LOG.warning("%s is not bound to VFIO yet. %s", address, problem)
        time.sleep(pause if pending else 0)
        pause = min(2 * pause, conf.discovery.interval)
