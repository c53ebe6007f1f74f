"""What is kept from one scan to the next never differs from what is worked out whole."""

import contextlib
import random
import shutil
import sys

import pytest

from lab import faults, guests, hosts, random_hosts
from lab.agent import Agent, in_process
from node_agent import threads
from node_agent.agent.scan_requests import WHOLE_HOST, Scope
from node_agent.model.gpu import Gpu
from node_agent.model.health import BY_COMMAND
from node_agent.model.history import Card
from node_agent.model.hypervisor import DOCUMENTED_GROUP, Hypervisor
from node_agent.model.pci import PciAddress
from node_agent.policy import memo
from node_agent.state.record import state_file

CARD = "0000:b1:00.0"
STEPS = 30


class Events:
    """Each method changes the host, and returns the functions that its uevent would name."""

    def __init__(self, chance, host, lab, folder):
        self.chance, self.host, self.lab, self.folder = chance, host, lab, folder
        self.now = 1_800_000_000.0
        self.agent = None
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

    def card_goes(self, gpu):
        if not gpu.vfs and len(self.agent.snapshot().host.gpus) > 1:
            self.host.remove(str(gpu.address))
        return [str(gpu.address)]

    def xid_is_logged(self, gpu):
        faults.log_xid(self.host, str(gpu.address), self.chance.choice((13, 48, 79, 94)))
        return [str(gpu.address)]

    def time_passes(self, _):
        self.now += self.chance.choice((1, 60, 3600))
        return []

    def fence_is_set_or_lifted(self, gpu):
        reason = self.chance.choice(("fan", None))
        change = {gpu.address: lambda card: card.fenced_for(BY_COMMAND, reason, self.now)}
        self.agent.scanner.amend(change)
        return []

    def host_reboots(self, _):
        faults.boot(self.host)
        return []

    def guest_comes_or_goes(self, gpu):
        held = str(self.chance.choice(gpu.functions).address)
        self.lab.set_guests(*[guests.domain("tenant", held)] * self.chance.randrange(2))
        return []

    def nova_conf_changes(self, _):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        random_hosts.write_nova_conf(self.chance, self.host, self.folder)
        return


def scope_of(functions):
    return WHOLE_HOST if functions is None else Scope.of(map(PciAddress.parse, functions))


def described(agent, snapshot):
    """The snapshot, and the whole status with the features' parts."""
    current = Hypervisor(DOCUMENTED_GROUP, "hv", "1", (), False, {}, frozenset())
    wanted = agent.status_contents(with_placement=False).wanted(snapshot, current).status
    assert {"mobility", "cards", "history", "topology"} <= wanted["gpu"].keys()
    verdicts = [(each["type"], each["message"]) for each in wanted.pop("conditions")]
    return snapshot, snapshot.all_findings, agent.scanner.state, wanted, verdicts


@pytest.mark.parametrize("seed", range(8))
def test_a_snapshot_and_its_status_equal_those_worked_out_whole(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_FIRST_PAUSE", 0)  # Else libvirt's reads count as a burst.
    chance = random.Random(seed)
    host = random_hosts.build_host(chance, tmp_path / "host")
    faults.boot(host)
    lab = Agent(tmp_path / "agent", "hv", host.root, None, None)
    lab.configure(nova={"config_files": tmp_path / "nova"}, health={"grace": seed % 2 * 5})
    lab.set_guests()
    events = Events(chance, host, lab, tmp_path / "nova")
    events.nova_conf_changes(None)
    kinds = [each for name, each in vars(Events).items() if not name.startswith("_")]
    with contextlib.closing(in_process(lab.config, dry_run=False)) as agent:
        events.agent = agent
        scanner = agent.scanner
        scanner.builder.clock = lambda: events.now
        snapshot = scanner.scan(save=True)
        for _ in range(STEPS):
            named = chance.choice(kinds)(events, chance.choice(snapshot.host.gpus))
            snapshot = scanner.scan(save=True, scope=scope_of(named))
            kept = described(agent, snapshot)
            assert agent.store.read() == state_file(lab.state_path / "state.json").load()
            with memo.bypassed():
                assert kept == described(agent, scanner.scan(save=True))
            described(agent, scanner.scan(save=True))


def test_an_event_on_one_card_calls_no_kept_function_for_another(mixed, tmp_path):
    lab = Agent(tmp_path / "agent", "hv", mixed.root, None, None)
    lab.set_guests()
    worked_out = set()

    def note_call(frame, event, _):
        if event == "call" and frame.f_back.f_code.co_name == "keeping":
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            module = frame.f_globals["__name__"].rpartition(".")[2]
            if isinstance(first, Gpu | Card) and module not in ("gpu", "memo"):  # The look-up.
                worked_out.add((module, str(first.address)))

    def react(driver):
        mixed.bind(CARD, driver)
        described(agent, agent.scanner.scan(anew=False, scope=scope_of([CARD])))

    with contextlib.closing(in_process(lab.config, dry_run=False)) as agent:
        agent.scanner.on_snapshot = lambda _: None  # A command would read libvirt for each scan.
        agent.scanner.scan()
        react("vfio-pci")
        react("vfio-pci")
        sys.setprofile(note_call)
        try:
            react("nvidia")
        finally:
            sys.setprofile(None)
    assert {found for found in worked_out if found[1] != CARD} == set()
    modules = {module for module, _ in worked_out}
    assert {
        "assess",
        "verdicts",
        "passthrough",
        "vgpu",
        "events",
        "describe",
        "mobility",
    } <= modules
