"""The agent restarts Nova. Placement and Kubernetes are real; Nova's reports are played.

tests/system has the same with nova-compute itself.
"""

import contextlib
import itertools
import json
import re
import signal
import time
from datetime import UTC, datetime

import pytest

from lab import agent, guests, killing
from lab.servers.proxy import Proxy
from lab.waiting import until
from node_agent.features.layout.apply import Applier
from node_agent.features.layout.model import RESHAPING
from node_agent.features.layout.nova import conf_file
from node_agent.model.pci import PciAddress
from node_agent.policy import leases

GPU, OTHER = "0000:17:00.0", "0000:3b:00.0"
PLACE = leases.path("default") + "/node-agent.nova-restart.0"
T4_1Q, T4_4Q = "CUSTOM_VGPU_NVIDIA_230", "CUSTOM_VGPU_NVIDIA_232"
WHOLE_T4 = "CUSTOM_PCI_10DE_1EB8"

# Each of these tests needs the cluster's one place.
pytestmark = pytest.mark.xdist_group("restarts of Nova")


def test_cards_that_change_together_cost_one_restart_of_a_closed_host(
    nova_host, command, kubernetes
):
    site = nova_host.site
    site.driver.add(OTHER, "T4")
    site.want("{vgpu: T4-4Q}")
    assert site.apply(flags=["--dry-run"])[-2:] == ["write", "restart"]
    assert site.apply()[-4:] == ["close", "write", "restart", "open"]
    assert (command.count, nova_host.on_sale(), site.fences()) == (2, {T4_4Q}, {})
    assert (nova_host.was_open, nova_host.is_open()) == ([False, False], True)
    assert not kubernetes.answers(PLACE)
    assert (site.apply(), command.count, nova_host.problems()) == ([], 2, [])

    with site.agent.running():
        for count, (entry, sold) in enumerate(
            [("{vgpu: T4-1Q}", T4_1Q), ("{passthrough: true}", WHOLE_T4)], 3
        ):
            site.want(entry)
            until(lambda sold=sold: nova_host.on_sale() == {sold} and nova_host.is_open(), 60)
            until(lambda: set(site.states().values()) == {"applied"} and not site.fences())
            assert command.count == count
    assert not any(nova_host.was_open)
    assert not [name for name in nova_host.placement.names(nova_host.name) if "_pci_" in name]
    assert not re.search("Traceback|still schedulable", site.agent.log())


def test_a_guest_can_boot_as_soon_as_the_layout_is_called_applied(nova_host, command, cloud, name):
    def is_applied():
        return cloud.conditions(name)["GPULayoutApplied"]["status"] == "True"

    def can_boot():
        return nova_host.on_sale() == {T4_4Q} and nova_host.is_open()

    def look_before_a_write(method, path):
        if method != "GET" and command.count == 2:
            time.sleep(0.5)  # A status that is on its way arrives meanwhile.
            said = is_applied()
            if not can_boot():
                said_while_off_sale.add(said)

    site, said_while_off_sale = nova_host.site, set()
    with Proxy(nova_host.placement) as proxy:
        site.agent.configure(placement={"endpoint": proxy.url})
        proxy.before = look_before_a_write
        site.want("{vgpu: T4-4Q}")
        with site.agent.running():
            until(lambda: can_boot() and is_applied(), 60)
    assert said_while_off_sale == {False}


def test_a_command_waits_for_another_run_after_the_restart_too(nova_host, command, monkeypatch):
    """The service releases the cards at the same moment, and has their locks while it does."""
    site, compare, locked = nova_host.site, Applier.compare, contextlib.ExitStack()

    def restart_and_take_the_card():
        nova_host.report()
        other = locked.enter_context(contextlib.closing(agent.in_process(site.agent.config, False)))
        locked.enter_context(other.tasks.acquire(PciAddress.parse(GPU), RESHAPING, None, True))
        monkeypatch.setattr(Applier, "compare", compare_and_give_it_back)

    def compare_and_give_it_back(applier):
        plans = compare(applier)
        seen.extend(plan.message for plan in plans)
        locked.close()
        return plans

    seen = []
    command.restart = restart_and_take_the_card
    site.apply("{vgpu: T4-4Q}")
    assert (seen[0], nova_host.on_sale()) == ("It is being changed.", {T4_4Q})


def test_a_build_is_waited_for_and_a_leak_does_not_keep_the_host_closed(nova_host, command):
    site, placement, name = nova_host.site, nova_host.placement, nova_host.name
    consumer = guests.guest_id(name)
    placement.allocate(name, consumer, MEMORY_MB=64)
    site.agent.configure(nova={"restart_timeout": 2})
    site.apply("{vgpu: T4-4Q}", status=1)
    assert f"{consumer} has an allocation here, and no domain" in nova_host.message()
    assert (command.count, nova_host.is_open(), nova_host.on_sale()) == (1, True, set())
    assert "close" not in site.apply(status=1)

    # Nova has defined its domain, which is not running yet.
    now = datetime.now(UTC).strftime("<nova:creationTime>%F %T</nova:creationTime><nova:name>")
    metadata = guests.nova_metadata("new", "small", "studio").replace("<nova:name>", now)
    site.agent.set_guests(guests.domain(name, running=False, metadata=metadata))
    site.apply(status=1)
    assert command.count == 1
    site.agent.set_guests(guests.domain(name, metadata=guests.nova_metadata("old", "s", "studio")))
    site.agent.configure(nova={"restart_timeout": 60})
    site.apply()
    assert (command.count, nova_host.on_sale()) == (2, {T4_4Q})


def test_a_build_that_slips_in_at_the_last_moment_is_waited_for(nova_host, command, monkeypatch):
    placement, name, write = nova_host.placement, nova_host.name, conf_file.write
    writes, builds, in_flight_at_restart = itertools.count(), [], []

    def write_beside_a_build(*arguments):
        """The agent writes at each of its tries, and the build lasts for three of them."""
        number = next(writes)
        if number == 0:
            builds.append(placement.allocate(name, VCPU=1))
        elif number == 3:
            placement.call("DELETE", builds.pop())
        return write(*arguments)

    monkeypatch.setattr(conf_file, "write", write_beside_a_build)
    command.restart = lambda: in_flight_at_restart.extend(builds) or nova_host.report()
    nova_host.site.apply("{vgpu: T4-4Q}")
    assert (in_flight_at_restart, command.count, nova_host.on_sale()) == ([], 2, {T4_4Q})


@pytest.mark.parametrize("fault", ["it does not start", "the file does not reach it"])
def test_a_restart_that_fails_is_undone_and_keeps_its_place(
    nova_host, command, kubernetes, name, fault
):
    def failing():
        if T4_4Q not in nova_host.conf.read_text() or fault == "the file does not reach it":
            return None
        nova_host.log.write_text("2027-01-01 03:00:00 7 ERROR nova nova.exception.Bad: no good\n")
        return "Job for nova-compute.service failed"

    site, before = nova_host.site, nova_host.conf.read_text()
    command.restart = failing
    site.agent.configure(nova={"restart_timeout": 3})
    site.apply("{vgpu: T4-4Q}", status=1)
    expected = "nova.exception.Bad: no good" if "start" in fault else "may not reach it"
    assert (expected in site.errors, site.fences()[GPU][:150] in site.errors) == (True, True)
    assert (nova_host.conf.read_text(), command.count, nova_host.is_open()) == (before, 3, True)
    assert (nova_host.on_sale(), nova_host.problems()) == (set(), [("NOVA_RESTART_FAILED", GPU)])
    assert kubernetes.get(PLACE)["spec"]["holderIdentity"] == name
    drift = site.json("fleet")["layoutDrift"]
    assert [host["reason"] for host in drift if host["host"] == name] == ["Failed"]
    with site.agent.running():
        until(lambda: expected in site.agent.log())
        site.json("sync")
    assert command.count == 3

    command.restart = nova_host.report
    site.agent.configure(nova={"restart_timeout": 60})
    site.apply()
    assert (nova_host.on_sale(), kubernetes.answers(PLACE)) == ({T4_4Q}, False)


def test_a_host_waits_for_a_place(nova_host, command, kubernetes, cloud, name):
    site = nova_host.site
    labels = {"node-agent.c5c3.io/nova-restart": "true"}
    taken = {"metadata": {"name": PLACE.rpartition("/")[2], "labels": labels}}
    kubernetes.call("POST", leases.path("default"), taken | {"spec": {"holderIdentity": "hv9"}})
    site.want("{vgpu: T4-4Q}")
    with site.agent.running():
        until(lambda: "behind hv9" in cloud.conditions(name)["GPULayoutApplied"]["message"])
        assert (command.count, nova_host.is_open(), nova_host.on_sale()) == (1, True, set())
        kubernetes.call("DELETE", PLACE)
        until(lambda: nova_host.on_sale() == {T4_4Q} and nova_host.is_open(), 60)
        until(lambda: not kubernetes.answers(PLACE))


@pytest.mark.parametrize("mistake", ["another file", "not read"])
def test_the_agent_owns_only_a_file_that_alone_names_the_gpus(
    nova_host, command, tmp_path, mistake
):
    site = nova_host.site
    if mistake == "another file":
        (nova_host.folder / "site.conf").write_text("[devices]\nenabled_mdev_types = nvidia-230\n")
    else:
        site.agent.configure(nova={"managed_file": tmp_path / "elsewhere.conf"})
    site.apply("{vgpu: T4-4Q}", status=1)
    assert ("site.conf:2" if mistake == "another file" else "is not among the files") in site.errors
    assert (command.count, nova_host.is_open(), nova_host.on_sale()) == (1, True, set())
    assert nova_host.problems() == [("NOVA_NOT_MANAGEABLE", None)]


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.cloud)])
def test_the_next_run_finishes_a_restart_that_was_killed(
    nova_host, command, kubernetes, monkeypatch, stride
):
    site = nova_host.site
    shapes = itertools.cycle([("{vgpu: {T4-4Q: 1}}", T4_4Q), ("{vgpu: {T4-1Q: 1}}", T4_1Q)])
    record = site.agent.state_path / "restart.json"
    stages = set()
    for step, (entry, sold) in zip(itertools.count(1, stride), shapes):
        # The card is reshaped without the restart, whose steps alone are counted.
        site.agent.configure(nova={"managed_file": None})
        site.apply(entry)
        site.agent.configure(nova={"managed_file": nova_host.conf})
        with monkeypatch.context() as environment:
            environment.setenv(killing.AT_STEP, str(step))
            done = site.agent.command("layout", "apply")
        stages.add(json.loads(record.read_text())["stage"])
        assert nova_host.on_sale() <= {sold}, step
        site.apply()
        assert (nova_host.on_sale(), nova_host.is_open()) == ({sold}, True), step
        assert (site.fences(), kubernetes.answers(PLACE)) == ({}, False), step
        if done.returncode != -signal.SIGKILL:
            break
    assert (done.returncode, any(nova_host.was_open)) == (0, False)
    assert stages >= {"none", "restarting"}
    assert stride > 1 or stages == {"none", "queued", "closing", "restarting", "reporting"}


@pytest.mark.parametrize("by_service", [False, True])
def test_a_host_is_opened_even_if_layouts_are_switched_off_in_the_middle(
    nova_host, command, kubernetes, by_service
):
    site = nova_host.site
    nova_host.placement.allocate(nova_host.name, MEMORY_MB=64)
    site.want("{vgpu: T4-4Q}")
    with site.agent.running():
        until(lambda: not nova_host.is_open())
    assert (nova_host.is_open(), kubernetes.answers(PLACE)) == (False, True)
    site.agent.configure(layout={"file": None}, nova={"managed_file": None})
    if by_service:
        with site.agent.running():
            until(lambda: not kubernetes.answers(PLACE))
    else:
        site.json("sync")
    assert (nova_host.is_open(), kubernetes.answers(PLACE), command.count) == (True, False, 1)
