"""The service gives way while Placement is crowded, unless somebody would be hurt by waiting."""

import contextlib
import time
from types import SimpleNamespace

import pytest

from lab import faults, hosts
from lab.agent import in_process
from lab.waiting import until
from node_agent.agent.changes import Changes
from node_agent.clients import pace

CARD, WHOLE = "0000:b1:00.0", "CUSTOM_PCI_10DE_20F1:1"


@pytest.fixture(params=["at its start", "after two slow answers"])
def service(request, agent, host, proxy, monkeypatch):
    """It is in the longest pause that it can make."""
    slow_answers = 0 if request.param == "at its start" else 2
    hosts.add_a100(host, CARD)
    agent.configure(
        discovery={"sysroot": host.root},
        kubernetes={"enabled": False},
        health={"grace": 0},
        placement={"start_spread": 0 if slow_answers else 600},
    )
    monkeypatch.setattr(pace.random, "random", lambda: 1.0)
    monkeypatch.setattr(pace, "_PAUSE_PER_SECOND", 1000)
    monkeypatch.setattr(pace, "_FIRST_PAUSE", 60)
    asked = []

    def slow_at_first(*call):
        asked.append(call)
        time.sleep(pace.CROWDED_SECONDS + 0.1 if len(asked) <= slow_answers else 0)

    @contextlib.contextmanager
    def running():
        proxy.before = slow_at_first
        with contextlib.closing(in_process(agent.config, dry_run=False, publishes=True)) as core:
            core.scanner.scan(save=True)
            core.publishing.start(core.observed, lambda *_: None)
            core.publishing.nudge()
            until(lambda: len(asked) >= slow_answers, timeout=20)
            time.sleep(pace.CROWDED_SECONDS + 1)
            assert len(asked) == slow_answers
            yield core

    return running


def test_the_pause_ends_by_itself_within_the_interval(service, agent, placement, name):
    agent.configure(discovery={"interval": 4})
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
        core.scanner.scan(save=True)
        core.publishing.nudge()
        until(lambda: not placement.candidates(name, WHOLE), timeout=20)


@pytest.mark.parametrize(
    ("answers", "pauses"),
    [
        ([0.01], []),
        ([2.5, 0.01], []),
        ([0.4, 0.4, 0.9, 0.02], [60, 120]),
        ([0.3, 0.3, 0.31, 0.3], [60, 120]),
        ([0.2, 0.2, 0.9, 0.4, 0.7], [60, 120, 240, 480]),
    ],
    ids=["idle", "slow login", "crowded for a while", "merely slow", "crowded for good"],
)
def test_a_first_sync_waits_for_room_but_not_for_ever(answers, pauses, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(pace, "time", clock)
    monkeypatch.setattr(pace.random, "random", lambda: 1.0)
    pacing, left = pace.Pace(lambda: 60), list(answers)

    def probe():
        with pacing.request():
            clock.sleep(left.pop(0))

    pacing.spread_start(30)
    with pacing.giving_way(unless=lambda: False):
        pacing.wait_for_room(probe)
        pacing.wait_for_room(probe)
    assert left == []
    assert clock.now == pytest.approx(30 + sum(answers) + sum(pauses))
