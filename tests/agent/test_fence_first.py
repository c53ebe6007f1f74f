"""Taking a card off sale is recorded first, and then waits for nothing."""

import contextlib
import json
import threading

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
def fence_held_before_its_save(agent, cloud, mixed, proxy, monkeypatch):
    """The card has died, and the tree has been listed. The scan saves the fence after the block."""
    requests, may_save = [], threading.Event()
    monkeypatch.setattr(read_ahead, "_FRESH_SECONDS", 60)
    monkeypatch.setattr(worker, "_CHECK_DELAY", 60)
    agent.configure(health={"grace": 0}, discovery={"interval": 3600})
    core = in_process(agent.config, dry_run=False, publishes=True)
    loop = ReconcileLoop(core)
    prepare = core.publishing.prepare_for_fence
    monkeypatch.setattr(core.publishing, "prepare_for_fence", lambda: (prepare(), may_save.wait()))
    loop.start()
    try:
        cloud.wait_until_synced(agent.name)
        core.reconcile()  # No pass is under way after this one.
        proxy.after = lambda method, path: requests.append(method)
        faults.fall_off_bus(mixed, CARD)
        core.scanner.requests.for_function(PciAddress.parse(CARD))
        until(lambda: requests)
        yield requests
        may_save.set()
        until(lambda: core.observed.effects.value.fences)
    finally:
        may_save.set()
        loop.stop()


def test_the_tree_is_listed_once_and_while_the_fence_is_saved(
    agent, cloud, mixed, proxy, monkeypatch
):
    with fence_held_before_its_save(agent, cloud, mixed, proxy, monkeypatch) as requests:
        assert requests == ["GET"]
    assert requests[:2] == ["GET", "PUT"]


def test_what_a_command_reserves_after_that_listing_is_still_released(
    agent, cloud, mixed, placement, proxy, monkeypatch
):
    with fence_held_before_its_save(agent, cloud, mixed, proxy, monkeypatch):
        agent.json("fence", OTHER, "--reason", "fan")
    agent.json("unfence", OTHER)
    assert placement.candidates(agent.name, "CUSTOM_PCI_10DE_20F1:1") == [
        f"{agent.name}_{OTHER.upper()}"
    ]
