"""The watchdog, servers that ask for timeouts or send too much, and reads that hang."""

import contextlib
import gc
import os
import threading
import time
import weakref

import pytest

from lab.agent import in_process
from lab.servers.faulty import FaultyProxy
from lab.servers.proxy import Proxy
from lab.waiting import until
from node_agent.clients import replies
from node_agent.host import timeouts
from node_agent.host.scan import scan
from node_agent.host.sysroot import Directory
from node_agent.model.errors import Unreachable
from node_agent.policy.classify import GpuRules
from node_agent.publish.worker import Worker


@pytest.mark.slow
def test_the_watchdog_is_fed_through_an_outage_and_not_while_the_loop_is_stuck(
    cloud, agent, tmp_path, monkeypatch
):
    monkeypatch.setenv("WATCHDOG_USEC", "400000")
    nova = tmp_path / "nova.conf"
    nova.write_text("")
    agent.configure(nova={"config_files": nova}, discovery={"interval": 0.1})
    with cloud.placement.frozen(), cloud.kubernetes.frozen(), agent.running():
        for _ in range(15):
            until(lambda: agent.notification() == "WATCHDOG=1")
        os.mkfifo(tmp_path / "pipe")
        (tmp_path / "pipe").rename(nova)
        until(lambda: "no longer fed" in agent.log())
        until(lambda: agent.notification() is None)
        assert [agent.notification() for _ in range(10)] == [None] * 10
        with nova.open("w"):
            (tmp_path / "plain").write_text("")
            (tmp_path / "plain").rename(nova)
        until(lambda: agent.notification() == "WATCHDOG=1")


def test_retry_after_is_honoured_however_often_the_host_changes(placement, agent):
    with FaultyProxy(placement, seed=0) as proxy:
        proxy.share, proxy.only = 1, ("429",)
        agent.configure(placement={"endpoint": proxy.url}, discovery={"interval": 0.1})
        with agent.running():
            until(lambda: proxy.injected)
            began = time.monotonic()
            until(lambda: proxy.injected.total() >= 3)
            assert time.monotonic() - began > 1.5


def test_an_operations_failed_read_does_not_outlast_the_publishers_next_one(placement, agent):
    agent.set_guests()
    agent.json("sync")
    with Proxy(placement) as proxy:
        agent.configure(placement={"endpoint": proxy.url})
        with contextlib.closing(in_process(agent.config, dry_run=False, publishes=True)) as core:
            for _ in range(2):  # From here on, the publisher's readings are all the same.
                assert core.reconcile().snapshot.placement_error is None
            proxy.before = lambda *_: 503
            assert core.scanner.reread(allocations=True).placement_error
            proxy.before = lambda *_: None
            assert core.reconcile().snapshot.placement_error is None


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), ("9" * 400, 120), ("Fri, 01 Jan 2100 00:00:00 GMT", 120), ("soon", 0), (None, 0)],
    ids=range(5),
)
def test_the_forms_of_retry_after(header, seconds):
    assert replies.retry_after(header) == seconds


def test_a_read_that_hangs_costs_one_card_and_one_thread(mixed, monkeypatch):
    monkeypatch.setattr(timeouts, "SECONDS", 1)
    released = threading.Event()

    class DeadCard(Directory):
        def read(self, path, *rest):
            if path.endswith("b1:00.0/config"):
                released.wait()
            return super().read(path, *rest)

    root, threads = DeadCard(str(mixed.root)), threading.active_count()
    for _ in range(3):
        found = scan(root, GpuRules())
        assert (len(found.gpus), list(map(str, found.unidentified))) == (2, ["0000:b1:00.0"])
        assert "gives no answer" in found.warnings[0]
    assert threading.active_count() <= threads + 1
    released.set()
    until(lambda: len(scan(root, GpuRules()).gpus) == 3)


def test_a_long_outage_keeps_only_its_last_error():
    worker, errors = Worker(None, None, lambda: 60, lambda: 0), weakref.WeakSet()

    def fail():
        errors.add(error := Unreachable("PlacementUnreachable", "It is down", ""))
        raise error

    for _ in range(20):
        with contextlib.suppress(Unreachable):
            worker.call(fail)
    gc.collect()
    assert len(errors) == 1
