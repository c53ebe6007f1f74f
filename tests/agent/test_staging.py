"""What the next scan would find again may be published before it is saved. Nothing else may."""

import contextlib

import pytest

from lab import faults, hosts
from lab.agent import Agent, in_process
from lab.waiting import until
from node_agent.agent.scan_requests import WHOLE_HOST
from node_agent.model.pci import PciAddress

CARD, NEW = "0000:b1:00.0", "0000:e3:00.0"


@pytest.fixture
def lab(mixed, tmp_path):
    faults.boot(mixed)
    made = Agent(tmp_path / "agent", "hv", mixed.root, None, None)
    made.set_guests()
    return made


@pytest.fixture
def core(lab):
    with contextlib.closing(in_process(lab.config, dry_run=False)) as agent:
        agent.scanner.scan(save=True)
        yield agent


def saved(lab):
    return (lab.state_path / "state.json").read_text()


def scan_in_a_hurry(core):
    return core.scanner.scan_for_loop(WHOLE_HOST, on_new_fence=lambda cards: None)


def new_card_that_is_dead(host):
    hosts.add_a100(host, NEW)
    faults.fall_off_bus(host, NEW)


@pytest.mark.parametrize(
    ("change", "is_staged"),
    [
        (lambda host: host.bind(CARD, "nvidia"), True),
        (lambda host: hosts.add_a100(host, NEW), True),
        (new_card_that_is_dead, False),
        (lambda host: faults.fall_off_bus(host, CARD), False),
        (lambda host: host.remove(CARD), False),
        (lambda host: faults.log_xid(host, CARD, 48), False),
        (faults.boot, False),
    ],
)
def test_only_a_new_card_or_driver_is_staged_until_a_scan(lab, core, mixed, change, is_staged):
    before = saved(lab)
    change(mixed)
    snapshot = scan_in_a_hurry(core)
    assert (saved(lab) == before) is is_staged
    assert (core.scanner.builder.save_at is not None) is is_staged
    assert not any("cannot be saved" in warning for warning in snapshot.warnings)
    scan_in_a_hurry(core)
    assert saved(lab) != before
    assert not core.store.has_unsaved()


def test_a_commands_save_wins_over_what_is_staged(lab, core, mixed):
    mixed.bind(CARD, "nvidia")
    scan_in_a_hurry(core)
    lab.command("fence", CARD, "--reason", "fan")
    scan_in_a_hurry(core)
    card = core.store.read().history.card(PciAddress.parse(CARD))
    assert (card.driver, card.is_fenced, core.store.has_unsaved()) == ("nvidia", True, False)


@pytest.mark.slow
def test_the_service_saves_what_is_staged_without_another_event(cloud, agent, mixed, proxy):
    def note(method, path):
        if method == "PUT":
            saved_before_each_write.append(NEW in saved(agent))

    saved_before_each_write = []
    agent.configure(discovery={"interval": 3600}, health={"interval": 3600})
    with agent.running():
        cloud.wait_until_synced(agent.name)
        mixed.bind(CARD, "nvidia-next")
        agent.uevent(device=CARD)
        until(lambda: "nvidia-next" in saved(agent))
        proxy.before = note
        hosts.add_a100(mixed, NEW)
        agent.uevent(device=NEW)
        until(lambda: len(saved_before_each_write) >= 2)
    assert all(saved_before_each_write)
