"""A scan reads only what its events concern, and finds what a scan of the whole host would."""

import contextlib
import random

import pytest

from lab import faults, guests, hosts
from lab.agent import Agent, in_process
from node_agent import threads
from node_agent.agent.scan_requests import ScanRequests, Scope
from node_agent.host.libvirt.source import LibvirtSource
from node_agent.host.scan import buses_concerned, scan, scan_buses
from node_agent.host.sysroot import open_sysroot
from node_agent.model.gpu import Health
from node_agent.model.pci import PciAddress
from node_agent.policy.classify import GpuRules
from node_agent.policy.guest_events import changed_functions

A2, ONE, TWO = map(PciAddress.parse, ("0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"))
PORT, BELOW, NEIGHBOUR = "0000:3a:01.0", "0000:3b:00.0", "0000:3c:00.0"


def scan_for(function, root, last):
    buses = buses_concerned(last, {PciAddress.parse(function)})
    return scan_buses(root, GpuRules(), last, buses)


def change_something(chance, host, last, spare):
    """Return the function that the event names, and whether other cards may have to be read."""
    card = str(chance.choice(last.gpus).address)
    match chance.randrange(8):
        case 0:
            hosts.add_a100(host, card := next(spare))
        case 1:
            host.add(other := next(spare), "15b3:101d", "020000", group=chance.choice((True, 90)))
            return other, True
        case 2 if card not in (str(A2), BELOW):
            host.remove(card)
        case 3:
            faults.fall_off_bus(host, card)
        case 4:
            faults.count_errors(host, PORT, fatal=chance.randrange(100))
            return PORT, False
        case 5:
            host.bind(NEIGHBOUR, chance.choice(("mlx5_core", "vfio-pci", None)))
            return NEIGHBOUR, False
        case 6 if card not in (str(A2), BELOW):
            host.write(host.path(card), **{chance.choice(("numa_node", "vendor")): "garbled"})
        case _:
            host.bind(card, chance.choice(("nvidia", "vfio-pci")))
    return card, False


@pytest.mark.parametrize("seed", range(1, 4))
def test_a_scan_of_the_named_cards_equals_a_whole_one(mixed, seed):
    mixed.add(BELOW, "10de:20f1", group=90, under=hosts.add_ports(mixed, "3a:01"))
    mixed.add(NEIGHBOUR, "15b3:101d", "020000", group=90)
    root = open_sysroot(str(mixed.root))
    chance = random.Random(seed)
    spare = iter(f"0000:{bus:02x}:00.0" for bus in range(0x40, 0xA0))
    last = scan(root, GpuRules())
    for _ in range(60):
        function, may_be_whole = change_something(chance, mixed, last, spare)
        found = scan_for(function, root, last)
        last = scan(root, GpuRules())
        if found or not may_be_whole:
            assert found == last
            assert [gpu.vitals for gpu in found.gpus] == [gpu.vitals for gpu in last.gpus]
    assert last.unidentified
    assert last.warnings
    hosts.add_a100(mixed, next(spare))
    assert scan_for(str(A2), root, last) is None


def test_a_burst_on_one_card_delays_no_other_card_or_source(monkeypatch):
    monkeypatch.setattr(threads, "_FIRST_PAUSE", 60)
    monkeypatch.setattr(threads, "_LONGEST_PAUSE", 60)
    requests = ScanRequests()
    its_vf = PciAddress.parse("0000:17:00.4")
    requests.for_function(A2)
    assert requests.take(0) == Scope.of([A2])
    requests.for_function(its_vf)
    assert requests.take(0) is None
    requests.for_function(ONE)
    assert requests.take(0) == Scope.of([its_vf, ONE])
    requests.for_source("annotation")
    assert requests.take(0) == Scope()
    requests.for_source("annotation")
    assert requests.take(0) is None


def test_a_change_in_libvirt_names_the_functions_that_it_concerns(mixed, tmp_path):
    def view(*parts):
        source = LibvirtSource([guests.driver_uri(tmp_path / "node.xml", parts)])
        with contextlib.closing(source):
            return source.read(GpuRules()).view

    devices = guests.node_devices(mixed)
    staying = guests.domain("staying", str(ONE))
    before = view(*devices, staying)
    assert changed_functions(before, view(*devices, staying, guests.domain("plain"))) == set()
    assert changed_functions(before, view(*devices, guests.domain("new", str(TWO)))) == {ONE, TWO}
    with_vgpu = guests.domain("vgpu", hosts.MDEV)
    (parent,) = changed_functions(before, view(*devices, staying, with_vgpu))
    assert (mixed.path(str(parent)) / hosts.MDEV).is_dir()
    assert changed_functions(view(), view(with_vgpu)) is None  # libvirt does not list that mdev.
    mixed.write(mixed.path(str(TWO)), numa_node=3)
    assert changed_functions(before, view(*guests.node_devices(mixed), staying)) == {TWO}


@pytest.fixture
def lab(mixed, tmp_path):
    made = Agent(tmp_path / "agent", "hv", mixed.root, None, None)
    made.set_guests()
    return made


def test_a_card_is_read_again_when_its_grace_ends(lab, mixed):
    with contextlib.closing(in_process(lab.config, dry_run=False)) as agent:
        agent.scanner.scan(save=True)
        faults.fall_off_bus(mixed, str(ONE))
        grace_ends = agent.scanner.scan(save=True).health.timers[ONE]
        faults.answer_again(mixed, str(ONE))
        agent.scanner.builder.clock = lambda: grace_ends
        snapshot = agent.scanner.scan(save=True, scope=Scope())
        assert snapshot.health.gpus[ONE].health is Health.HEALTHY


def test_an_earlier_reading_does_not_undo_what_a_command_has_seen(lab, mixed):
    lab.configure(health={"grace": 0})
    with contextlib.closing(in_process(lab.config, dry_run=False)) as agent:
        faults.fall_off_bus(mixed, str(ONE))
        assert agent.scanner.scan(save=True).health.fenced == {ONE}
        faults.answer_again(mixed, str(ONE))
        lab.command("unfence", str(ONE), "--clear-faults")
        assert agent.scanner.scan(save=True, scope=Scope()).health.fenced == set()
