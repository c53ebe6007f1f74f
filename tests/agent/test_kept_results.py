"""What is kept from one scan to the next never differs from what is worked out whole."""

import contextlib
import random
import shutil

import pytest

from lab import faults, guests, hosts, random_hosts
from lab.agent import Agent, in_process
from node_agent import threads
from node_agent.documents import to_json
from node_agent.model.hypervisor import DOCUMENTED_GROUP, Hypervisor
from node_agent.policy import memo, status

STEPS = 25


class Events:
    """Each method changes the host, and returns the functions that its uevent would name."""

    def __init__(self, chance, host, lab, folder):
        self.chance, self.host, self.lab, self.folder = chance, host, lab, folder
        self.spare = iter(f"0000:{bus:02x}:00.0" for bus in range(0x40, 0xA0))

    def driver_changes(self, gpu):
        function = str(self.chance.choice(gpu.functions).address)
        self.host.bind(function, self.chance.choice(("nvidia", "vfio-pci", None)))
        return [function]

    def card_dies_or_answers(self, gpu):
        self.chance.choice((faults.fall_off_bus, faults.answer_again))(self.host, str(gpu.address))
        return [str(gpu.address)]

    def errors_are_counted(self, gpu):
        faults.count_errors(self.host, str(gpu.address), fatal=self.chance.randrange(3))
        return [str(gpu.address)]

    def vgpu_type_changes(self, gpu):
        for vf in (each for each in gpu.vfs if each.vendor_vfio):
            current = self.chance.choice((0, 1153, 1154))
            self.host.write(self.host.path(str(vf.address)) / "nvidia", current_vgpu_type=current)
        return [str(gpu.address)]

    def vfs_go(self, gpu):
        if gpu.vfs and not gpu.mdevs and self.chance.random() < 0.3:
            self.host.remove_vfs(str(gpu.address))
        return [str(gpu.address)]

    def card_comes(self, _):
        add = self.chance.choice((hosts.add_a100, hosts.add_t4, hosts.add_l40s))
        add(self.host, card := next(self.spare))
        return [card]

    def guest_comes_or_goes(self, gpu):
        held = str(self.chance.choice(gpu.functions).address)
        self.lab.set_guests(*[guests.domain("tenant", held)] * self.chance.randrange(2))
        return []

    def nova_conf_changes(self, _):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        random_hosts.write_nova_conf(self.chance, self.host, self.folder)
        return []


def described(snapshot):
    current = Hypervisor(DOCUMENTED_GROUP, "hv", "1", (), False, {}, frozenset())
    return snapshot, to_json(status.own_fields(snapshot, snapshot.findings, current))


@pytest.mark.parametrize("seed", range(8))
def test_a_snapshot_and_its_status_equal_those_worked_out_whole(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_FIRST_PAUSE", 0)  # Else libvirt's reads count as a burst.
    chance = random.Random(seed)
    host = random_hosts.build_host(chance, tmp_path / "host")
    lab = Agent(tmp_path / "agent", "hv", host.root, None, None)
    lab.configure(nova={"config_files": tmp_path / "nova"}, health={"grace": 0})
    lab.set_guests()
    events = Events(chance, host, lab, tmp_path / "nova")
    events.nova_conf_changes(None)
    kinds = [each for name, each in vars(Events).items() if not name.startswith("_")]
    with contextlib.closing(in_process(lab.config, dry_run=False)) as agent:
        scanner = agent.scanner
        scanner.builder.clock = lambda: 1_800_000_000.0
        snapshot = scanner.scan(save=True)
        for _ in range(STEPS):
            named = chance.choice(kinds)(events, chance.choice(snapshot.host.gpus))
            snapshot = scanner.scan(save=True, only=named)
            kept = described(snapshot)
            with memo.bypassed():
                assert kept == described(scanner.scan(save=True))
            scanner.scan(save=True)


def test_an_event_on_one_card_leaves_the_others_results_alone(mixed, tmp_path):
    worked_out = []
    count = memo.per_card(lambda gpu: worked_out.append(str(gpu.address)))
    lab = Agent(tmp_path / "agent", "hv", mixed.root, None, None)
    with contextlib.closing(in_process(lab.config, dry_run=False)) as agent:
        list(map(count, agent.scanner.scan(save=True).host.gpus))
        worked_out.clear()
        mixed.bind("0000:b1:00.0", "nvidia")
        list(map(count, agent.scanner.scan(save=True, only=["0000:b1:00.0"]).host.gpus))
    assert worked_out == ["0000:b1:00.0"]
