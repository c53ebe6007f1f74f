"""Logs each change of a GPU's health or fence, and each signal that is lost or is back."""

import logging

from node_agent.model.health import HostHealth
from node_agent.policy.health import news

LOG = logging.getLogger(__name__)


class HealthLog:
    def __init__(self) -> None:
        self._announced: dict[str, str] = {}
        self._notes: tuple[str, ...] = ()

    def update(self, health: HostHealth) -> None:
        for each in news.since(self._announced, health):
            news.note(self._announced, each.topic, each.gist)
            if each.reason:
                level = logging.WARNING if each.gist else logging.INFO
                fields = {"pci_address": each.address, "event": each.reason}
                LOG.log(level, "%s", each.message, extra={"extra": fields})  # As oslo.log wants it.
        before, self._notes = self._notes, health.notes
        for note in before:
            if note not in health.notes:
                LOG.info("Cleared: %s", note)
        for note in health.notes:
            if note not in before:
                LOG.warning("%s", note)
