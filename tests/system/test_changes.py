"""One table of situations, run against every command and controller that changes a card.

tests/policy/test_purposes.py has all the rules. This shows that each way to a card goes by them,
and that a dry run answers as the real one does.
"""

import contextlib

import pytest

from lab import faults, guests, pci_bus
from lab.agent import Agent
from lab.fabric.boards import Hgx
from lab.resets import Resets
from lab.servers.base import unused_port
from lab.stepping import SteppedService

CLASS = "CUSTOM_PCI_10DE_2335"
COMMANDS = ("layout", "vfio", "clean", "reset")
CONTROLLERS = ("layout", "vfio", "repair")


class World:
    """An HGX board, whose first GPU is on its vendor's driver."""

    def __init__(self, placement, cli, host, name, folder, stack):
        self.placement, self.cli, self.host, self.folder = placement, cli, host, folder
        faults.boot(host)
        self.board = Hgx(host, folder / "board")
        self.gpu = self.board.addresses[1]
        host.bind(self.gpu, "nvidia")
        stack.enter_context(pci_bus.running(host))
        self.resets = stack.enter_context(Resets(host))
        self.resets.equip(self.gpu)
        self.agent = Agent(folder / "agent", name, host.root, None, placement)
        self.agent.configure(fabric=self.board.settings, placement={"owner": "agent"})
        self.agent.set_guests()
        self.provider = f"{name}_{self.gpu.upper()}"
        self.flags = []
        assert self.run("sync").status == 0

    def run(self, *arguments):
        return self.cli("--config-file", self.agent.config, *arguments)

    def want_passthrough(self, wanted=True):
        file = self.folder / "layout.yaml"
        entry = f"{{address: '{self.gpu}', passthrough: true}}"
        file.write_text(f"{{version: 1, layouts: {{a: [{entry}]}}}}")
        self.agent.configure(layout={"file": file if wanted else None})

    def was_changed(self):
        """Say whether the card was reset or rebound, and put it back."""
        changed = (
            bool(self.resets.done)
            or (self.host.path(self.gpu) / "driver").resolve().name != "nvidia"
        )
        self.resets.done.clear()
        self.host.bind(self.gpu, "nvidia")
        self.host.write(self.gpu, driver_override="(null)")
        (self.agent.state_path / "layout.json").unlink(missing_ok=True)
        return changed

    def command(self, which, *flags):
        self.want_passthrough(which == "layout")
        words = {"layout": ("layout", "apply"), "vfio": ("vfio", "bind", self.gpu)}
        done = self.run(*words.get(which, (which, self.gpu)), *flags, *self.flags)
        assert done.status in (0, 1, 3), done.err
        return done.status == 0

    def controller(self, which):
        self.want_passthrough(which == "layout")
        self.agent.configure(
            vfio={"bind": self.gpu if which == "vfio" else None},
            cleaning={"enabled": which == "repair"},
        )
        if which == "repair":
            self.run("unfence", "all", "--force")  # Else the cards would be cleaned too.
            faults.log_xid(self.host, self.gpu, 119)
        with SteppedService(self.agent.config) as service:
            service.step()
        return self.was_changed()


def free(world):
    pass


def a_running_guest(world):
    world.agent.set_guests(guests.domain("g", world.gpu))


def a_guest_that_is_shut_off(world):
    world.agent.set_guests(guests.domain("g", world.gpu, running=False))


def an_allocation(world):
    world.placement.allocate(world.provider, **{CLASS: 1})


def an_active_partition(world):
    assert world.run("fabric", "activate", "--size", 8).status == 0


def a_decommissioned_host(world):
    assert world.run("decommission").status == 0


def libvirt_down(world):
    world.agent.config.with_name("node.xml").unlink()


def placement_down(world):
    world.agent.configure(placement={"endpoint": f"http://127.0.0.1:{unused_port()}"})


def no_fence_can_hold(world):
    name = f"{world.agent.name}-nova"
    world.placement.create(name, VCPU=8)
    (world.folder / "nova.conf").write_text(f'[pci]\ndevice_spec = {{"address": "{world.gpu}"}}\n')
    world.agent.name = name
    world.agent.configure(
        DEFAULT={"host": name, "state_path": world.folder / "state"},
        placement={"owner": "nova"},
        nova={"config_files": world.folder / "nova.conf"},
    )
    world.agent.state_path = world.folder / "state"


def no_fence_but_the_host_is_disabled(world):
    no_fence_can_hold(world)
    world.placement.set_traits(world.agent.name, ["COMPUTE_STATUS_DISABLED"])


def no_fence_but_nova_compute_is_stopped(world):
    no_fence_can_hold(world)
    world.host.write(world.host.root / "proc/1", comm="systemd")


def no_fence_but_force(world):
    no_fence_can_hold(world)
    world.flags = ["--force"]


# Which commands and which controllers go ahead. `[vfio] bind` and a layout's passthrough give a
# stopped guest or a build what it is waiting for.
TABLE = {
    free: (COMMANDS, CONTROLLERS),
    a_running_guest: ((), ()),
    a_guest_that_is_shut_off: (("layout",), ("layout", "vfio")),
    an_allocation: ((), ("vfio",)),
    an_active_partition: ((), ()),
    a_decommissioned_host: ((), ()),
    libvirt_down: ((), ()),
    placement_down: ((), ("vfio",)),
    no_fence_can_hold: ((), ("vfio",)),
    no_fence_but_the_host_is_disabled: (COMMANDS, CONTROLLERS),
    no_fence_but_nova_compute_is_stopped: (COMMANDS, CONTROLLERS),
    no_fence_but_force: (COMMANDS, ("vfio",)),
}


@pytest.fixture
def world(placement, cli, host, name, tmp_path):
    with contextlib.ExitStack() as stack:
        yield World(placement, cli, host, name, tmp_path, stack)


@pytest.mark.parametrize("situation", TABLE, ids=lambda situation: situation.__name__)
def test_every_way_to_a_card_gets_the_same_answer(world, situation):
    commands, controllers = TABLE[situation]
    situation(world)
    assert tuple(c for c in COMMANDS if world.command(c, "--dry-run")) == commands
    assert not world.was_changed()
    for command in COMMANDS:
        allowed = command in commands
        assert (world.command(command), world.was_changed()) == (allowed, allowed), command
    assert tuple(filter(world.controller, CONTROLLERS)) == controllers


def test_placement_does_not_offer_a_card_while_its_driver_changes(world):
    offered = []
    bind = world.host.bind

    def watched(*arguments):
        offered.append(world.provider in world.placement.candidates(world.agent.name, f"{CLASS}:1"))
        bind(*arguments)

    world.host.bind = watched
    assert world.command("vfio")
    assert offered == [False, False]
    assert world.provider in world.placement.candidates(world.agent.name, f"{CLASS}:1")
