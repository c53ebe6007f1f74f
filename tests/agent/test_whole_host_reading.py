"""The whole host is read beside the service's other scans, and never undoes what they have seen."""

import contextlib
import threading
import time

import pytest

from lab import faults, hosts
from lab.agent import Agent, in_process
from lab.waiting import until
from node_agent.agent import sysfs_source
from node_agent.agent.loop import ReconcileLoop
from node_agent.agent.scan_requests import Scope
from node_agent.model.gpu import Health
from node_agent.model.pci import PciAddress

A2, ONE, TWO = map(PciAddress.parse, ("0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"))


@pytest.fixture
def lab(mixed, tmp_path):
    faults.boot(mixed)
    made = Agent(tmp_path / "agent", "hv", mixed.root, None, None)
    made.set_guests()
    made.configure(health={"grace": 0, "interval": 3600}, discovery={"interval": 3600})
    return made


@contextlib.contextmanager
def running(lab):
    core = in_process(lab.config, dry_run=False, publishes=True)
    loop = ReconcileLoop(core)
    loop.start()
    try:
        until(lambda: core.scanner.current)
        yield core, loop
    finally:
        loop.stop()


@contextlib.contextmanager
def held_after(monkeypatch, name, is_chosen=lambda *_: True):
    """Hold a function of the sysfs source after it has read. The event says that it is held."""
    read = getattr(sysfs_source, name)
    is_held, may_return = threading.Event(), threading.Event()

    def holding(*arguments):
        found = read(*arguments)
        if is_chosen(*arguments):
            is_held.set()
            may_return.wait()
        return found

    monkeypatch.setattr(sysfs_source, name, holding)
    try:
        yield is_held
    finally:
        may_return.set()


def driver_of(snapshot, card):
    return next(gpu.driver for gpu in snapshot.host.gpus if gpu.address == card)


@pytest.mark.parametrize("asker", ["a resync", "an operation"])
def test_a_card_is_fenced_while_the_whole_host_is_being_read(lab, mixed, monkeypatch, asker):
    with running(lab) as (core, loop):
        scanner = core.scanner
        mixed.bind(str(TWO), "unannounced")
        with held_after(monkeypatch, "scan") as is_held:
            asking = threading.Thread(target=loop.resync if asker == "a resync" else scanner.scan)
            asking.start()
            until(is_held.is_set)
            faults.fall_off_bus(mixed, str(ONE))
            scanner.requests.for_function(ONE)
            until(lambda: scanner.current.health.fenced == {ONE})
            assert driver_of(scanner.current, TWO) != "unannounced"
            later = []
            publish = scanner.on_snapshot
            scanner.on_snapshot = lambda snapshot: (later.append(snapshot), publish(snapshot))
        asking.join()
        until(lambda: later and driver_of(later[-1], TWO) == "unannounced")
    # The held reading has the card from before it died.
    assert {each.host.gpus[1].health for each in later} == {Health.UNHEALTHY}


def test_a_reading_of_the_whole_host_that_is_stuck_makes_the_service_overdue(lab, monkeypatch):
    with running(lab) as (_, loop):
        until(lambda: loop.overdue() < 0)
        with held_after(monkeypatch, "scan") as is_held:
            loop.resync()
            until(is_held.is_set)
            time.sleep(0.1)
            assert loop.overdue() >= 0.1
        until(lambda: loop.overdue() < 0)


def test_the_reading_counts_towards_the_duration_of_the_scan_that_uses_it(lab, monkeypatch):
    durations = []
    with running(lab) as (core, loop):
        monkeypatch.setattr(core.metrics, "count_scan", durations.append)
        with held_after(monkeypatch, "scan") as is_held:
            loop.resync()
            until(is_held.is_set)
            time.sleep(0.3)
        until(lambda: any(seconds >= 0.3 for seconds in durations))


def test_a_poll_acts_on_a_dead_card_before_it_has_read_the_next(lab, mixed, monkeypatch):
    def is_next_card(_, card):
        return card == TWO

    monkeypatch.setattr(sysfs_source.timeouts, "SECONDS", 3600)
    with running(lab) as (core, _), held_after(monkeypatch, "read_vitals", is_next_card):
        faults.fall_off_bus(mixed, str(ONE))
        polling = threading.Thread(target=core.sources.poll, args=[core.scanner.requests])
        polling.start()
        until(lambda: core.scanner.current.health.fenced == {ONE})
        assert polling.is_alive()


@pytest.fixture
def core(lab):
    with contextlib.closing(in_process(lab.config, dry_run=False)) as agent:
        agent.scanner.scan(save=True)
        yield agent


def test_cards_that_an_operation_has_read_again_do_not_go_back(core, mixed):
    core.scanner.read_ahead()
    mixed.bind(str(ONE), "changed")
    core.scanner.reread(cards=True)
    assert driver_of(core.scanner.scan(save=True, scope=Scope()), ONE) == "changed"


def test_a_card_that_comes_during_the_reading_stays(core, mixed, monkeypatch):
    new = PciAddress.parse("0000:e3:00.0")
    reading = threading.Thread(target=core.scanner.read_ahead)
    with held_after(monkeypatch, "scan") as is_held:
        reading.start()
        until(is_held.is_set)
        hosts.add_a100(mixed, str(new))
        core.scanner.scan(save=True, scope=Scope.of([new]))
    reading.join()
    found = core.scanner.scan(save=True, scope=Scope()).host.gpus
    assert [gpu.address for gpu in found] == [A2, ONE, TWO, new]


def test_a_reading_that_has_failed_is_reported_by_the_next_scan(core, mixed):
    devices = mixed.root / "sys/bus/pci/devices"
    moved = devices.rename(devices.with_name("moved"))
    core.scanner.read_ahead()
    assert "Cannot list" in core.scanner.scan(save=True, scope=Scope()).host.sysfs_problem
    moved.rename(devices)
    assert core.scanner.scan(save=True, scope=Scope()).host.sysfs_problem is None
