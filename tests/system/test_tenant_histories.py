"""Seeded histories of tenants, layouts, cleanings, reboots, lost providers and crashes.

Between two tenants of a whole card there is a passed cleaning, and every guest that is defined can
start after a reboot.
"""

import contextlib
import itertools
import os
import random
import shutil
import uuid
from collections import Counter
from dataclasses import dataclass

import pytest

from lab import faults, guests
from lab.agent import Agent
from lab.nvidia.driver import Driver
from lab.resets import Resets
from lab.stepping import Clock, SteppedService

CARDS = ("0000:17:00.0", "0000:3b:00.0")
WHOLE, VGPU = "CUSTOM_PCI_10DE_1EB8", "VGPU"
SHAPES = ("passthrough: true", "passthrough: true", "vgpu: {T4-4Q: 2}", "vgpu: {T4-4Q: 1}", None)
FOLDERS = ("etc/libvirt/qemu", "var/lib/libvirt/ch", "srv/known-to-nobody")
SEEDS, STEPS = int(os.environ.get("LAB_HISTORIES", "4")), 30


class Crash(BaseException):
    """Ends the service at once, past every handler of the agent's."""


@dataclass
class Tenant:
    id: str
    card: str
    mdev: str | None
    allocation: str
    has_guest: bool

    def domain(self):
        return guests.domain(self.id, self.mdev or self.card, uuid=self.id, running=False)


class World:
    """The truth about two T4s, and the scheduler's part."""

    def __init__(self, chance, placement, host, name, folder, cli, stack):
        self.chance, self.placement, self.host, self.name, self.cli = (
            chance,
            placement,
            host,
            name,
            cli,
        )
        self.clock, self.totals, self.tenants = Clock(), Counter(), []
        self.last_tenant = {}
        """For each card that has had a tenant since its last cleaning, WHOLE or VGPU."""
        faults.boot(host)
        self.driver = stack.enter_context(Driver(host))
        resets = stack.enter_context(Resets(host))
        resets.on_reset = self._on_reset
        self.harmed = []
        for card in CARDS:
            self.driver.add(card, "T4")
            resets.equip(card)
        self.file, self.passed, self.server = (folder / n for n in ("layout.yaml", "passed", "up"))
        self.passed.touch()
        self.server.touch()
        self.shapes = dict(zip(CARDS, SHAPES[1:], strict=False))
        self.write_layout()
        self.is_cleaning = True
        command = f"""sh -c 'test -e {self.server} && echo "$0" >>{self.passed}'"""
        self.agent = Agent(folder / "agent", name, host.root, None, placement)
        self.agent.configure(
            placement={"owner": "agent", "mdev_types": "nvidia-232"},
            layout={"file": self.file, **self.driver.options},
            cleaning={"enabled": True, "command": command},
            discovery={"vgpu_grace": 0},
        )
        self.agent.set_guests()
        self.serve()

    def run(self, *arguments):
        done = self.cli("--config-file", self.agent.config, *arguments)
        self.driver.settle()
        return done

    def serve(self, crash_at=0):
        """Start the service, and let it do all that is due in an hour."""
        changes = itertools.count(1)

        def maybe_crash(_):
            if next(changes) == crash_at:
                self.totals["crashes"] += 1
                raise Crash

        self.driver.settle()
        with SteppedService(self.agent.config, self.clock) as service, contextlib.suppress(Crash):
            service.agent.changes.listeners.append(maybe_crash)
            service.step(3600)
        self.driver.settle()
        for card in self.passed.read_text().split():
            self.totals["cleanings"] += 1
            self.last_tenant.pop(card, None)
        self.passed.write_text("")

    def then_serve(self):
        self.serve(crash_at=self.chance.choice((0, 0, self.chance.randint(1, 8))))

    def write_layout(self):
        entries = (
            f"{{address: '{card}', {shape}}}" for card, shape in self.shapes.items() if shape
        )
        self.file.write_text(f"{{version: 1, layouts: {{a: [{', '.join(entries)}]}}}}")

    def show_guests(self):
        self.agent.set_guests(*(tenant.domain() for tenant in self.tenants if tenant.has_guest))

    def offers(self):
        if not self.placement.find(self.name):
            return []
        return [
            (kind, provider, next(c for c in CARDS if c[5:7] in provider[len(self.name) :].lower()))
            for kind in (WHOLE, VGPU)
            if self.placement.answers(f"/resource_classes/{kind}")
            for provider in self.placement.candidates(self.name, f"{kind}:1")
        ]

    def _mostly_whole(self, options, is_whole):
        return self.chance.choices(options, [5 if is_whole(o) else 1 for o in options])[0]

    def _on_reset(self, card, _):
        if any(tenant.card == card for tenant in self.tenants):
            self.harmed.append(card)

    # The events

    def a_tenant_comes(self):
        if not (offers := self.offers()):
            return self.serve()
        kind, provider, card = self._mostly_whole(offers, lambda offer: offer[0] == WHOLE)
        mdev = None
        if kind == VGPU:
            free = sorted(self.driver.cards[card].vgpus.keys() - {t.mdev for t in self.tenants})
            mdev = free[0] if free else str(uuid.UUID(int=self.chance.getrandbits(128), version=4))
            if not free:  # Nova makes one.
                (self.host.path(card) / "mdev_supported_types/nvidia-232/create").write_text(mdev)
        tenant = str(uuid.uuid4())
        allocation = self.placement.allocate(provider, tenant, **{kind: 1})
        has_guest = kind == VGPU or self.chance.random() < 0.7
        self.tenants.append(Tenant(tenant, card, mdev, allocation, has_guest))
        self.last_tenant[card] = kind
        self.totals[kind] += 1
        self.show_guests()
        return self.serve()

    def a_tenant_leaves(self):
        if self.tenants:
            self._leave(self._mostly_whole(self.tenants, lambda tenant: not tenant.mdev))
        self.then_serve()

    def _leave(self, tenant):
        self.tenants.remove(tenant)
        self.show_guests()
        self.placement.call("DELETE", tenant.allocation)

    def the_layout_changes(self):
        self.shapes[self.chance.choice(CARDS)] = self.chance.choice(SHAPES)
        self.write_layout()
        if self.chance.random() < 0.2:
            self.file.write_text("{")
        self.then_serve()

    def cleaning_is_switched(self):
        self.is_cleaning = not self.is_cleaning
        self.agent.configure(cleaning={"enabled": self.is_cleaning})
        self.server.touch()
        self.serve()
        # A card that became a vGPU card while nothing was cleaned has been shared uncleaned.
        for card in CARDS:
            if (
                self.is_cleaning
                and self.driver.driver_of(card) == "nvidia"
                and card in self.last_tenant
            ):
                self.last_tenant[card] = VGPU

    def the_sites_server_comes_or_goes(self):
        if self.server.exists():
            self.server.unlink()
        else:
            self.server.touch()
        self.then_serve()

    def a_provider_is_lost(self):
        for name in self.placement.names(self.name)[1:]:
            if not self.placement.consumers(name):
                self.placement.call("DELETE", self.placement.path(name))
        self.then_serve()

    def the_host_is_decommissioned_and_onboarded(self):
        for tenant in list(self.tenants):
            self._leave(tenant)
        self.totals["decommissions"] += self.run("decommission").status == 0
        self.run("onboard")
        self.then_serve()

    def the_host_reboots(self):
        defined = [tenant for tenant in self.tenants if tenant.has_guest]
        folder = self.chance.choice(FOLDERS)
        for path in FOLDERS:
            shutil.rmtree(self.host.root / path, ignore_errors=True)
        self.host.write(self.host.root / FOLDERS[0])
        self.host.write(self.host.root / folder, **{f"{t.id}.xml": t.domain() for t in defined})
        self.driver.reboot()
        faults.boot(self.host)
        if self.chance.random() < 0.7:  # Else it is a pod, which has no boot unit.
            self.run("layout", "apply", "--boot")
            self.check_that_guests_can_start(defined)
        self.serve()
        self.check_that_guests_can_start(defined)
        self.totals["guests at a reboot"] += len(defined)

    # The properties

    def check_that_guests_can_start(self, tenants):
        for tenant in tenants:
            vgpus = self.driver.cards[tenant.card].vgpus
            if tenant.mdev:
                assert tenant.mdev in vgpus
                assert vgpus[tenant.mdev].id == "nvidia-232"
            else:  # libvirt can bind it to VFIO, but not while it carries vGPUs.
                assert not vgpus

    def check_that_no_used_card_is_offered(self):
        for kind, _, card in self.offers() if self.is_cleaning else ():
            last = self.last_tenant.get(card)
            assert last is None or last == kind == VGPU, (card, last, kind)


EVENTS = {
    World.a_tenant_comes: 8,
    World.a_tenant_leaves: 7,
    World.the_layout_changes: 4,
    World.the_host_reboots: 3,
    World.cleaning_is_switched: 1.5,
    World.the_sites_server_comes_or_goes: 1,
    World.a_provider_is_lost: 1,
    World.the_host_is_decommissioned_and_onboarded: 1,
}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_card_is_sold_used_and_no_guest_loses_its_device(
    seed, placement, host, name, tmp_path, cli
):
    chance = random.Random(seed)
    with contextlib.ExitStack() as stack:
        world = World(chance, placement, host, name, tmp_path, cli, stack)
        for event in chance.choices(list(EVENTS), list(EVENTS.values()), k=STEPS):
            event(world)
            print(
                event.__name__, world.shapes, world.is_cleaning, world.last_tenant, world.offers()
            )
            world.check_that_no_used_card_is_offered()
            world.check_that_guests_can_start(world.tenants)
            assert world.harmed == []

        # In the end the pool has not drained.
        for tenant in list(world.tenants):
            world._leave(tenant)
        world.shapes = dict.fromkeys(CARDS, SHAPES[0])
        world.write_layout()
        world.is_cleaning = False
        world.cleaning_is_switched()
        world.serve()
        assert (world.last_tenant, len(world.offers())) == ({}, 2), world.run("discover").out
    print(world.totals)
    assert min(world.totals[WHOLE] + world.totals[VGPU], world.totals["cleanings"]) > 1
