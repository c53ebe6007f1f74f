"""Taking a card off sale is recorded first, and then waits for nothing."""

import contextlib
import itertools
import json
import threading

import pytest

from lab import faults, hosts
from lab.agent import in_process
from lab.waiting import until
from node_agent.agent import publishing
from node_agent.agent.loop import ReconcileLoop
from node_agent.model.pci import PciAddress
from node_agent.publish import worker
from node_agent.publish.placement import read_ahead

CARD, OTHER = "0000:b1:00.0", "0000:ca:00.0"


def is_inventory_write(method, path):
    return method == "PUT" and path.endswith("/inventories")


def test_a_fence_is_recorded_first_and_goes_before_the_history_and_the_status(
    agent, cloud, mixed, proxy, monkeypatch
):
    def where_it_shows():
        state = json.loads((agent.state_path / "state.json").read_text())
        events = "".join(f.read_text() for f in (agent.state_path / "history").glob("*.json"))
        places = {
            "ledger": any(tree["reservedBefore"] for tree in state["trees"].values()),
            "history": "Unhealthy" in events,
            "status": cloud.gpu(agent.name, CARD).get("health") == "Unhealthy",
        }
        return {place for place, shows in places.items() if shows}

    def look(method, path):
        if is_inventory_write(method, path):
            at_the_write.append(where_it_shows())

    at_the_write = []
    monkeypatch.setattr(publishing, "_FENCE_SECONDS", 30)  # A busy machine must not end the wait.
    agent.configure(health={"grace": 0})
    core = in_process(agent.config, dry_run=False, publishes=True)
    loop = ReconcileLoop(core)
    loop.start()
    try:
        cloud.wait_until_synced(agent.name)
        proxy.before = look
        faults.fall_off_bus(mixed, CARD)
        core.scanner.requests.for_function(PciAddress.parse(CARD))
        until(lambda: where_it_shows() == {"ledger", "history", "status"})
    finally:
        loop.stop()
    assert at_the_write == [{"ledger"}]


def test_a_fence_does_not_wait_for_other_cards_to_be_offered(agent, cloud, mixed, placement, proxy):
    new_cards = [f"0000:{bus:02x}:00.0" for bus in range(0x40, 0x46)]
    writes, has_begun = [], threading.Event()

    def note(method, path):
        if is_inventory_write(method, path):
            writes.append(path)
        if method == "POST" and not has_begun.is_set():
            has_begun.set()
            faults.fall_off_bus(mixed, CARD)
            agent.announce_change(CARD)
            until(lambda: "fenced" in agent.log().lower())

    agent.configure(health={"grace": 0})
    with agent.running():
        cloud.wait_until_synced(agent.name)
        fenced = placement.path(f"{agent.name}_{CARD.upper()}", "inventories")
        proxy.before = note
        for card in new_cards:
            hosts.add_a100(mixed, card)
        agent.hang_up()
        until(lambda: len(writes) > len(new_cards))
    assert writes.index(fenced) <= 1


@contextlib.contextmanager
def idle_service(agent, cloud, monkeypatch):
    """It is in sync, and makes no request until the test gives it cause."""
    monkeypatch.setattr(worker, "_CHECK_DELAY", 60)
    agent.configure(health={"grace": 0}, discovery={"interval": 3600})
    core = in_process(agent.config, dry_run=False, publishes=True)
    loop = ReconcileLoop(core)
    loop.start()
    try:
        cloud.wait_until_synced(agent.name)
        core.reconcile()  # No pass is under way after this one.
        yield core
    finally:
        loop.stop()


def kill_card(core, host):
    faults.fall_off_bus(host, CARD)
    core.scanner.requests.for_function(PciAddress.parse(CARD))


@contextlib.contextmanager
def fence_held_before_its_save(agent, cloud, mixed, proxy, monkeypatch):
    """The card has died, and its provider has been read. The scan saves after the block."""
    requests, may_save = [], threading.Event()
    monkeypatch.setattr(read_ahead, "_FRESH_SECONDS", 60)
    with idle_service(agent, cloud, monkeypatch) as core:
        prepare = core.publishing.prepare_for_fence
        monkeypatch.setattr(
            core.publishing, "prepare_for_fence", lambda *args: (prepare(*args), may_save.wait())
        )
        proxy.after = lambda method, path: requests.append(method)
        kill_card(core, mixed)
        try:
            until(lambda: requests)
            yield requests
        finally:
            may_save.set()
        until(lambda: core.observed.effects.value.fences)


def test_the_provider_is_read_once_and_while_the_fence_is_saved(
    agent, cloud, mixed, proxy, monkeypatch
):
    with fence_held_before_its_save(agent, cloud, mixed, proxy, monkeypatch) as requests:
        assert requests == ["GET"]
    assert requests[:2] == ["GET", "PUT"]


def test_what_a_command_reserves_after_that_read_is_still_released(
    agent, cloud, mixed, placement, proxy, monkeypatch
):
    with fence_held_before_its_save(agent, cloud, mixed, proxy, monkeypatch):
        agent.json("fence", OTHER, "--reason", "fan")
    agent.json("unfence", OTHER)
    assert placement.candidates(agent.name, "CUSTOM_PCI_10DE_20F1:1") == [
        f"{agent.name}_{OTHER.upper()}"
    ]


def requests_before_the_first_write(proxy, action):
    requests = []
    proxy.before = lambda method, path: requests.append((method, path))
    action()
    return "".join(path for _, path in itertools.takewhile(lambda r: r[0] == "GET", requests))


def change_behind_the_agents_back(placement, names):
    for name in names:
        placement.set_traits(name, {*placement.traits(name), "CUSTOM_OF_THE_SITE"})


def set_reserved(placement, name, reserved):
    held = placement.inventories(name)
    placement.put(name, "inventories", {k: v | {"reserved": reserved} for k, v in held.items()})


def fence_by_death(core, host):
    kill_card(core, host)
    until(lambda: PciAddress.parse(CARD) in core.observed.effects.value.fences)


def test_a_whole_card_is_closed_before_the_tree_is_listed_and_the_rest_is_mended_after(
    agent, cloud, mixed, placement, proxy, monkeypatch
):
    agent.json("sync")
    agent.json("fence", OTHER, "--reason", "fan")
    with idle_service(agent, cloud, monkeypatch) as core:
        set_reserved(placement, f"{agent.name}_{OTHER.upper()}", 0)
        asked = requests_before_the_first_write(proxy, lambda: fence_by_death(core, mixed))
        assert placement.candidates(agent.name, "CUSTOM_PCI_10DE_20F1:1") == []
    own = placement.path(f"{agent.name}_{CARD.upper()}")
    assert asked == f"{own}{own}/allocations"


@pytest.mark.parametrize("read_ahead_for", [CARD, OTHER])
def test_a_reservation_made_since_the_last_pass_is_never_recorded_as_the_fences(
    agent, cloud, mixed, placement, proxy, monkeypatch, read_ahead_for
):
    # Had the answer to such a write been lost, the fence's end would release that reservation.
    requests = []
    monkeypatch.setattr(read_ahead, "_FRESH_SECONDS", 60)
    with idle_service(agent, cloud, monkeypatch) as core:
        prepare = core.publishing.prepare_for_fence

        def prepare_and_wait(snapshot, _):
            prepare(snapshot, {PciAddress.parse(read_ahead_for)})
            until(lambda: requests)

        monkeypatch.setattr(core.publishing, "prepare_for_fence", prepare_and_wait)
        set_reserved(placement, f"{agent.name}_{CARD.upper()}", 1)
        proxy.before = lambda method, path: requests.append((method, path))
        fence_by_death(core, mixed)
    assert [request for request in requests if is_inventory_write(*request)] == []


def test_a_provider_that_was_deleted_just_before_its_fence_comes_back_closed(
    agent, cloud, mixed, placement, monkeypatch
):
    name = f"{agent.name}_{CARD.upper()}"
    with idle_service(agent, cloud, monkeypatch) as core:
        placement.call("DELETE", placement.path(name))
        fence_by_death(core, mixed)
    assert placement.inventories(name)["CUSTOM_PCI_10DE_20F1"]["reserved"] == 1


def test_a_fence_asks_about_no_other_card_first(agent, cloud, mixed, placement, proxy, monkeypatch):
    agent.json("sync")
    agent.json("fence", OTHER, "--reason", "fan")
    children = placement.names(agent.name)[1:]
    with idle_service(agent, cloud, monkeypatch) as core:
        change_behind_the_agents_back(placement, children)
        asked = requests_before_the_first_write(proxy, lambda: fence_by_death(core, mixed))
    assert [name for name in children if placement.path(name) in asked] == [
        f"{agent.name}_{CARD.upper()}"
    ]
    assert placement.candidates(agent.name, "CUSTOM_PCI_10DE_20F1:1") == []


def test_a_fence_by_allocation_asks_about_no_other_card_and_keeps_its_fence(
    beside_nova, mixed, placement, proxy, tmp_path
):
    def provider_of(card):
        return f"{root}_pci_{card.replace(':', '_').replace('.', '_')}"

    root = beside_nova.name
    first, second, spare = cards = ("0000:3b:00.0", "0000:3c:00.0", "0000:3d:00.0")
    placement.create(root, VCPU=64)
    for card in cards:
        hosts.add_t4(mixed, card)
        placement.create(provider_of(card), root, VGPU=4)
    nova = tmp_path / "nova.conf"
    nova.write_text("[devices]\nenabled_mdev_types = nvidia-232\n")
    beside_nova.configure(nova={"config_files": nova})
    beside_nova.json("sync")
    beside_nova.json("fence", first, "--reason", "fan")
    held_at_each_write = []

    def look(method, path):
        if method == "PUT" and path.startswith("/allocations/"):
            held_at_each_write.append([bool(placement.consumers(provider_of(c))) for c in cards])

    proxy.after = look
    asked = requests_before_the_first_write(
        proxy, lambda: beside_nova.json("fence", second, "--reason", "fan")
    )
    assert [card for card in cards if placement.path(provider_of(card)) in asked] == [second]
    assert held_at_each_write == [[True, True, False]]
    assert placement.candidates(root, "VGPU:1") == [provider_of(spare)]


@pytest.mark.parametrize("being_read", ["traits", "allocations"])
def test_a_fence_interrupts_the_reading_of_other_cards(
    agent, cloud, mixed, placement, proxy, monkeypatch, being_read
):
    def note(method, path):
        is_of_other = any(path == f"{other}/{being_read}" for other in others)
        if method == "GET" and is_of_other:
            order.append("read")
        if is_inventory_write(method, path):
            order.append("fence")
        if is_of_other and order == ["read"]:
            kill_card(core, mixed)
            until(lambda: core.scanner.current.health.fenced)

    order = []
    agent.set_guests()
    for bus in range(0x40, 0x44):
        hosts.add_a100(mixed, f"0000:{bus:02x}:00.0")
    with idle_service(agent, cloud, monkeypatch) as core:
        names = [name for name in placement.names(agent.name) if ":4" in name]
        others = [placement.path(name) for name in names]
        change_behind_the_agents_back(placement, names)
        proxy.before = note
        core.publishing.check()
        until(lambda: order.count("read") >= len(others) and "fence" in order)
    assert order[:3] == ["read", "fence", "read"]
