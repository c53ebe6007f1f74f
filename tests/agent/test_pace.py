"""The service gives way while Placement is crowded, unless somebody would be hurt by waiting."""

import contextlib
import time

import pytest

from lab import faults, hosts
from lab.agent import in_process
from lab.waiting import until
from node_agent.agent.changes import Changes
from node_agent.clients import pace

CARD, WHOLE = "0000:b1:00.0", "CUSTOM_PCI_10DE_20F1:1"


@pytest.fixture
def service(agent, host, proxy, monkeypatch):
    """Its first two answers from Placement are slow, and it then makes the longest pause."""
    hosts.add_a100(host, CARD)
    agent.configure(
        discovery={"sysroot": host.root}, kubernetes={"enabled": False}, health={"grace": 0}
    )
    monkeypatch.setattr(pace.random, "random", lambda: 1.0)
    monkeypatch.setattr(pace, "_PAUSE_PER_SECOND", 1000)
    asked = []

    def slow_at_first(*request):
        asked.append(request)
        time.sleep(pace.CROWDED_SECONDS + 0.1 if len(asked) <= 2 else 0)

    @contextlib.contextmanager
    def running():
        proxy.before = slow_at_first
        with contextlib.closing(in_process(agent.config, dry_run=False, publishes=True)) as core:
            core.scan(save=True)
            core.publishing.start(core.observed, lambda *_: None)
            core.publishing.nudge()
            until(lambda: len(asked) >= 2, timeout=20)
            time.sleep(pace.CROWDED_SECONDS + 1)
            assert len(asked) == 2
            yield core

    return running


def test_the_pause_ends_by_itself_within_the_interval(service, agent, placement, name):
    agent.configure(discovery={"interval": 3})
    with service():
        until(lambda: any(placement.totals(name).values()))
        assert placement.candidates(name, WHOLE)


def test_a_command_ends_the_pause(service, placement, name):
    with service() as core:
        core.publishing.publish(Changes.none(dry_run=False))
        assert placement.candidates(name, WHOLE)


def test_a_fence_ends_the_pause(service, agent, host, placement, name):
    agent.json("sync")
    assert placement.candidates(name, WHOLE)
    with service() as core:
        faults.fall_off_bus(host, CARD)
        core.scan(save=True)
        core.publishing.nudge()
        until(lambda: not placement.candidates(name, WHOLE), timeout=20)
