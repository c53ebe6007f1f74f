"""Seeded histories of requests, crashes and restarts."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from lab.agent import Agent, in_process
from lab.fabric.boards import Crash, Hgx, InProcess
from node_agent.features.fabric import hook, housekeeping
from node_agent.features.fabric.manager import Manager
from node_agent.features.fabric.partitions import PartitionCommands
from node_agent.features.fabric.policy.facts import Facts, of_usage
from node_agent.model.errors import AgentError
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.usage import CardUsage, Holder, HolderKind, Holding, Usage
from node_agent.model.virt import Guest

STEPS = 250


class History:
    def __init__(self, host, folder, model, seed):
        self.random, self.now, self.seen = random.Random(seed), 1e9, Counter()
        self.board = Hgx(host, folder / "board", model)
        self.agent = Agent(folder / "agent", "hv", host.root, None, None)
        self.agent.configure(fabric=self.board.settings)
        self.core = in_process(self.agent.config, dry_run=False)
        with self.board.state() as self.state:
            self.client = InProcess(self.state, lambda: self.now)
        self.guests = {}
        """Running ones, by partition."""
        self.orphans = set()
        """Idle when the ledger was lost, and so not provably the agent's."""
        self.names = map(str, itertools.count())
        self.ids = {
            PciAddress.parse(a): PciId.parse(self.board.model.ids)
            for a in self.board.addresses.values()
        }

    @property
    def manager(self):
        return Manager(self.core, self.client, clock=lambda: self.now)

    @property
    def commands(self):
        return PartitionCommands(self.core, self.manager, self.facts)

    def facts(self, _=True):
        held = tuple(
            Holding(Holder(HolderKind.GUEST, guest.id, guest.name), gpu)
            for guest in self.guests.values()
            for gpu in guest.pci_devices
        )
        usage = Usage(dict.fromkeys(self.ids, CardUsage()), held)
        return replace(of_usage(self.ids, usage), read_at=self.now)

    def any_partition(self):
        return self.random.choice(list(self.board.model.table))

    def request(self):
        self.commands.activate(self.random.choice((1, 2, 4, 8)), None, None)

    def deactivate(self):
        self.commands.deactivate(self.random.choice(self.state["active"] or [1]), False)

    def start_guest(self):
        number, name = self.any_partition(), next(self.names)
        guest = Guest(name, name, True, frozenset(map(PciAddress.parse, self.board.gpus(number))))
        try:
            hook.prepare(self.manager, Facts(self.ids), guest, id)
            if any(guest.pci_devices & other.pci_devices for other in self.guests.values()):
                raise AgentError("Libvirt", "The device is in use", "")
        except (AgentError, Crash):
            hook.release(self.manager, Facts(self.ids), guest, id)
            raise
        assert number in self.state["active"]
        self.run(number, guest)

    def run(self, number, guest):
        for gpu in self.board.gpus(number):
            self.board.host.write(gpu, enable=int(bool(guest)))
        self.guests[number] = guest
        if not guest:
            del self.guests[number]

    def stop_guest(self):
        if self.guests:
            number = self.random.choice(sorted(self.guests))
            guest = self.guests[number]
            self.run(number, None)
            if self.random.random() < 0.7:  # Else libvirt is down, and runs no hook.
                hook.release(self.manager, Facts(self.ids), guest, id)

    def housekeep(self):
        self.now += self.random.choice((1, 10, 200)) if self.state["waitingSince"] is None else 1
        with self.manager.session(self.facts(), id) as session:
            session.connect()
            housekeeping.run(session)

    def restart_fabric_manager(self):
        self.state.update(running=True, active=[], waitingSince=self.now)

    def stop_fabric_manager(self):
        self.state["running"] = self.random.random() < 0.5 and self.state["running"]

    def arm_a_fault(self):
        flag, effect = self.random.choice(("-a", "-d", "-l")), self.random.random() < 0.5
        code = self.random.choice((-2, -5, -10))
        self.state["faults"].append({"flag": flag, "code": code, "times": 1, "takesEffect": effect})

    def arm_a_crash(self):
        flag = self.random.choice(("-a", "-d", "-l", "--set-activated-list"))
        self.client.crash = flag, self.random.random() < 0.5

    def lose_ledger(self):
        self.orphans |= set(self.state["active"])
        (self.agent.state_path / "fabric.json").unlink(missing_ok=True)

    def step(self):
        actions = {
            self.request: 3,
            self.deactivate: 3,
            self.start_guest: 8,
            self.stop_guest: 4,
            self.housekeep: 8,
            self.restart_fabric_manager: 2,
            self.stop_fabric_manager: 0.5,
            self.arm_a_fault: 2,
            self.arm_a_crash: 2,
            self.lose_ledger: 0.5,
        }
        (action,) = self.random.choices(list(actions), list(actions.values()))
        try:
            action()
            self.seen[action.__name__] += 1
        except (AgentError, Crash) as error:
            self.seen[getattr(error, "reason", "Crash")] += 1

    def check(self):
        table = self.board.model.table
        modules = [module for number in self.state["active"] for module in table[number]]
        assert len(modules) == len(set(modules))
        if self.state["waitingSince"] is None:
            assert self.guests.keys() <= set(self.state["active"])
            self.orphans &= set(self.state["active"])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("model", ["h200", "a100", "b200"])
def test_no_overlap_no_leak_and_no_loss(host, tmp_path, model, seed):
    history = History(host, tmp_path, model, seed)
    history.housekeep()
    for _ in range(STEPS):
        history.step()
        history.check()
    assert {"Crash", "start_guest", "PartitionOverlap", "FabricManagerRefused"} <= set(history.seen)

    history.state["faults"], history.client.crash = [], None
    if not history.state["running"]:
        history.restart_fabric_manager()
    for number in list(history.guests):
        history.housekeep()
        history.run(number, None)
    for _ in range(4):
        history.housekeep()
        history.now += 300
    assert set(history.state["active"]) <= history.orphans
    states = {each.state for each in history.commands.partitions().partitions}
    assert states <= ({"Available", "Active"} if history.orphans else {"Available"})
