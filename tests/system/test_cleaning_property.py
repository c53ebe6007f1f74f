"""No card reaches a second tenant uncleaned, and none is reset under a guest."""

import contextlib
import itertools
import random
import threading
import time
import uuid

import pytest
import requests
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from lab import faults, guests, hosts, pci_bus
from lab.agent import Agent, in_process
from lab.resets import Resets
from lab.waiting import until
from node_agent.features.cleaning import cleaning
from node_agent.model.errors import AgentError
from node_agent.model.pci import PciAddress

CARDS = ("0000:b1:00.0", "0000:ca:00.0")
CLASS, TRAIT = "CUSTOM_PCI_10DE_20F1", "HW_PCI_ONE_TIME_USE"
_numbers = itertools.count()


class Crash(BaseException):
    """Ends an operation at once, past every handler of the agent's."""


class World:
    """The truth about two cards, and the scheduler's and Nova's part."""

    def __init__(self, placement, folder, owner, stack):
        self.placement, self.owner = placement, owner
        self.name = f"cleaned-{owner}-{next(_numbers)}"
        self.host = hosts.empty_server(folder / self.name / "host")
        faults.boot(self.host)
        self.host.write(self.host.root / "sys/bus/pci/drivers/nvidia", unbind="")
        self.resets = stack.enter_context(Resets(self.host))
        for card, driver in zip(CARDS, ("vfio-pci", "nvidia"), strict=True):
            self.host.add(card, "10de:20f1", driver=driver)
            self.resets.equip(card)
        stack.enter_context(pci_bus.running(self.host))
        self.resets.on_reset = self._on_reset
        self.during_reset = lambda card: None
        self.dirty, self.allocations, self.guests, self.violations = set(), {}, {}, []
        self.builds = 0
        self.agent = Agent(folder / self.name / "agent", self.name, self.host.root, None, placement)
        self.agent.configure(placement={"owner": owner}, cleaning={"enabled": True})
        self.agent.set_guests()
        if owner == "nova":
            placement.create(self.name, VCPU=8)
            for card in CARDS:
                self.make_provider(card)
        self.agent.command("unfence", "all", "--force")  # The cards are new.

    def provider(self, card):
        return f"{self.name}_{card.upper()}"

    def make_provider(self, card):
        self.placement.create(self.provider(card), self.name, [TRAIT], **{CLASS: 1})

    def build(self, card):
        """Return the tenant, if Placement lets it have the card."""
        tenant = str(uuid.uuid4())
        try:
            self.allocations[card] = self.placement.allocate(
                self.provider(card), tenant, **{CLASS: 1}
            )
        except requests.HTTPError:
            return None
        if card in self.dirty:
            self.violations.append(f"{card} has reached a second tenant uncleaned")
        self.dirty.add(card)
        self.guests[card] = tenant
        self.builds += 1
        if self.owner == "nova":
            until(lambda: self.set_reserved(card, 1))
        return tenant

    def set_reserved(self, card, reserved):
        with contextlib.suppress(requests.HTTPError):
            inventory = {CLASS: {"total": 1, "reserved": reserved}}
            self.placement.put(self.provider(card), "inventories", inventory)
            return True
        return False

    def end_allocation(self, card):
        if path := self.allocations.pop(card, None):
            self.placement.call("DELETE", path)

    def is_offered(self, card):
        return self.provider(card) in self.placement.candidates(self.name, f"{CLASS}:1")

    def _on_reset(self, card, _):
        if card in self.guests:
            self.violations.append(f"{card} was reset under a guest")
        self.dirty.discard(card)
        self.during_reset(card)


cards = st.sampled_from(CARDS)


class Histories(RuleBasedStateMachine):
    def __init__(self, placement, folder, cli, owner, totals):
        super().__init__()
        self.cli, self.totals = cli, totals
        self.stack = contextlib.ExitStack()
        self.world = World(placement, folder, owner, self.stack)
        self.sync()

    def run(self, *arguments):
        return self.cli("--config-file", self.world.agent.config, *arguments)

    def show_guests(self):
        domains = (guests.domain(t, card, uuid=t) for card, t in self.world.guests.items())
        self.world.agent.set_guests(*domains)

    @rule()
    def sync(self):
        assert self.run("sync").status == 0

    @rule(card=cards)
    def build(self, card):
        if self.world.build(card):
            self.show_guests()
            if (
                self.world.owner == "agent"
            ):  # libvirt's event. Beside Nova, the agent may miss it all.
                self.sync()

    @rule(card=cards, guest=st.booleans(), allocation=st.booleans())
    def leave(self, card, guest, allocation):
        if guest or not allocation:
            self.world.guests.pop(card, None)
            self.show_guests()
        if allocation or not guest:
            self.world.end_allocation(card)

    @rule(card=cards)
    def lose_the_provider(self, card):
        if card not in self.world.allocations:
            self.world.placement.call(
                "DELETE", self.world.placement.path(self.world.provider(card))
            )
            if self.world.owner == "nova":
                self.world.make_provider(card)
            self.sync()

    @rule(card=cards, lifts=st.booleans())
    def fence(self, card, lifts):
        self.run(*(("unfence", card) if lifts else ("fence", card, "--reason", "fan")))

    @rule(card=cards, crash_at=st.integers(0, 5), race=st.sampled_from([None, "build", "use"]))
    def clean(self, card, crash_at, race):
        world, steps = self.world, itertools.count(1)

        def maybe_crash(_):
            if next(steps) == crash_at:
                self.totals["crashes"] += 1
                raise Crash

        def racing(card):
            world.during_reset = lambda card: None
            if race == "use":  # Someone releases it, and a whole tenancy passes.
                world.set_reserved(card, 0)
            if world.build(card):
                world.set_reserved(card, 1)
                del world.guests[card]
                world.end_allocation(card)

        world.during_reset = racing if race else lambda card: None
        agent = in_process(world.agent.config, dry_run=False, publishes=True)
        agent.changes.listeners.append(maybe_crash)
        with contextlib.closing(agent), contextlib.suppress(AgentError, Crash):
            cleaning.clean(agent, PciAddress.parse(card))
        world.during_reset = lambda card: None

    @invariant()
    def no_dirty_card_is_on_offer(self):
        assert self.world.violations == []
        assert [card for card in self.world.dirty if self.world.is_offered(card)] == []

    def teardown(self):
        with self.stack:
            for card in CARDS:
                self.leave(card, True, True)
            for card in CARDS:
                self.run("unfence", card)
                assert self.run("clean", card).status == 0
                assert self.world.is_offered(card)
            assert (self.world.host.path(CARDS[1]) / "driver").resolve().name == "nvidia"
            self.totals["builds"] += self.world.builds


@pytest.mark.parametrize("owner", ["nova", "agent"])
def test_any_history_of_builds_crashes_and_fences(placement, tmp_path, cli, owner):
    totals = {"builds": 0, "crashes": 0}
    run_state_machine_as_test(
        lambda: Histories(placement, tmp_path, cli, owner, totals),
        settings=settings(max_examples=7, stateful_step_count=20),
    )
    assert min(totals.values()) > 3, totals


def test_builds_race_a_service_that_keeps_being_killed(placement, libvirtd, tmp_path):
    chance, done = random.Random(19), threading.Event()

    def tenants():
        while not done.wait(0.02):
            for card in CARDS:
                if tenant := world.build(card):
                    domain = connection.defineXML(
                        guests.domain(tenant, card, kind="qemu", uuid=tenant)
                    )
                    time.sleep(chance.uniform(0, 0.2))
                    world.end_allocation(card) if chance.random() < 0.3 else None
                    time.sleep(chance.uniform(0, 0.3))
                    del world.guests[card]
                    domain.undefine()
                    world.end_allocation(card)

    with contextlib.ExitStack() as stack:
        world = World(placement, tmp_path, "nova", stack)
        connection = stack.enter_context(contextlib.closing(libvirtd.connect()))
        world.agent.configure(libvirt={"uri": libvirtd.socket_uri}, discovery={"interval": 1})
        (thread := threading.Thread(target=tenants)).start()
        stack.callback(thread.join)
        stack.callback(done.set)
        for number in range(12):
            with world.agent.running() as service:
                if number % 3 == 0:  # Else most cleanings are cut short, and few tenants come.
                    until(lambda n=world.builds: world.builds > n)
                resets = len(world.resets.done) + 1
                until(lambda n=resets: len(world.resets.done) >= n, pause=0.005)
                time.sleep(chance.uniform(0, 1) ** 3)
                service.kill()
        done.set()
        thread.join()
        with world.agent.running():
            until(lambda: all(map(world.is_offered, CARDS)))
        assert (world.violations, world.dirty, world.builds > 4) == ([], set(), True)
        assert (world.host.path(CARDS[1]) / "driver").resolve().name == "nvidia"
