"""Taking a card out of scheduling waits for no other card, and for no read of the Hypervisor."""

import contextlib
import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from lab import faults, guests, hosts
from lab.servers.faulty import FaultyProxy
from lab.servers.scripted import write_kubeconfig
from lab.waiting import until
from node_agent.model.hypervisor import FENCE_ANNOTATION

pytestmark = pytest.mark.slow

A2, ONE, TWO = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"
A100 = "CUSTOM_PCI_10DE_20F1"


@pytest.fixture
def cards(placement, agent, name):
    """No resync comes in time to help."""
    agent.configure(discovery={"interval": 3600}, health={"grace": 0.5, "interval": 1})
    agent.json("sync")
    return lambda: len(placement.candidates(name, f"{A100}:1"))


def driver_of(agent, card):
    devices = agent.api.call("GET", "/v1/gpus").json["gpuDevices"]
    return next(each["driver"] for each in devices if each["pciAddress"] == card)


@contextlib.contextmanager
def reading_no_other_card(cloud, agent, mixed):
    """The A2 changes without a word. Only a scan that reads it would notice."""
    with agent.running():
        cloud.wait_until_synced(agent.name)
        time.sleep(3)  # The start's own scans are whole.
        mixed.bind(A2, "unannounced")
        yield
        assert driver_of(agent, A2) == "nvidia"
        agent.hang_up()
        until(lambda: driver_of(agent, A2) == "unannounced")


def test_a_poll_and_the_end_of_a_grace_read_only_the_dead_card(cloud, agent, mixed, cards, name):
    with reading_no_other_card(cloud, agent, mixed):
        faults.fall_off_bus(mixed, ONE)
        until(lambda: cards() == 1)


def test_events_on_one_card_do_not_hide_the_death_of_another(cloud, agent, mixed, cards, name):
    def is_fenced_amid_events():
        agent.uevent(device=TWO)
        return cards() == 1

    with reading_no_other_card(cloud, agent, mixed):
        for _ in range(40):  # That is longer than a reading is trusted without a poll.
            agent.uevent(device=TWO)
            time.sleep(0.1)
        faults.fall_off_bus(mixed, ONE)
        until(is_fenced_amid_events)


def test_a_vendors_file_fences_without_a_read_of_other_cards(cloud, agent, mixed, cards, tmp_path):
    (folder := tmp_path / "vendors").mkdir()
    agent.configure(vendor_files={"directory": folder})
    mixed.add(chip := "0000:d0:00.0", "1f00:0001", "ff0000")
    devices = [
        {"vendor": "examplechip", "model": "EX-200", "uuid": f"EX-{minor}", "minor": str(minor)}
        | {"topology": {"busID": address}, "status": {"healthy": address == chip}}
        for minor, address in enumerate((ONE, chip))
    ]
    with reading_no_other_card(cloud, agent, mixed):
        (folder / "chips.json").write_text(json.dumps(devices))
        until(lambda: cards() == 1)
        assert until(lambda: cloud.gpu(agent.name, chip))["model"] == "EX-200"


def test_a_finding_fences_without_a_read_of_other_cards(cloud, agent, mixed, cards, name, tmp_path):
    agent.set_guests()
    spec = json.dumps({"product_id": "20f1", "managed": "no"})
    (tmp_path / "nova.conf").write_text(f"[pci]\ndevice_spec = {spec}\n")
    agent.configure(nova={"config_files": tmp_path / "nova.conf"})
    with reading_no_other_card(cloud, agent, mixed):
        mixed.bind(ONE, "nouveau")
        agent.uevent(device=ONE)
        assert until(lambda: cloud.fences(name).get(ONE))["sources"] == ["finding"]


def test_a_used_card_is_reserved_without_a_read_of_other_cards(
    cloud, agent, mixed, cards, name, libvirtd
):
    def is_reserved(card):
        return cloud.placement.inventories(f"{name}_{card.upper()}")[A100]["reserved"]

    agent.configure(libvirt={"uri": libvirtd.socket_uri}, cleaning={"enabled": True})
    agent.command("unfence", "all", "--force")
    with (
        reading_no_other_card(cloud, agent, mixed),
        contextlib.closing(libvirtd.connect()) as connection,
    ):
        mixed.bind(ONE, "nvgrace_gpu_vfio_pci")
        domain = connection.defineXML(guests.domain(name, ONE, kind="qemu"))
        try:
            until(lambda: is_reserved(ONE))
            until(lambda: driver_of(agent, ONE) == "nvgrace_gpu_vfio_pci")  # Its own card is read.
            cloud.placement.allocate(f"{name}_{TWO.upper()}", str(uuid.uuid4()), **{A100: 1})
            agent.api.call("PUT", f"/v1/fences/{ONE}", {"reason": "Placement is read for this"})
            until(lambda: is_reserved(TWO))
        finally:
            domain.undefine()


def test_an_error_of_a_port_reads_only_the_cards_below_it(cloud, agent, mixed, cards, name):
    port = hosts.add_ports(mixed, "3a:01")
    mixed.add(below := "0000:3b:00.0", "10de:20f1", driver="vfio-pci", under=port)
    mixed.add(network := "0000:5e:00.0", "15b3:101d", "020000")
    with reading_no_other_card(cloud, agent, mixed):
        agent.uevent(device=network)
        faults.fall_off_bus(mixed, below)
        agent.uevent(device=port.name)
        until(lambda: below in cloud.fences(name))


def annotate(kubernetes, name, *fenced):
    kubernetes.annotate(name, FENCE_ANNOTATION, json.dumps(dict.fromkeys(fenced, "fan")))


@contextlib.contextmanager
def failing_reads(proxy):
    time.sleep(2)  # The watch is open by now, and the proxy leaves it so.
    proxy.only = ("5xx",)
    proxy.share = 1
    yield
    proxy.share = 0


@pytest.fixture
def proxy(kubernetes, agent, cards, tmp_path):
    user = yaml.safe_load(kubernetes.kubeconfig.read_text())["users"][0]["user"]
    with FaultyProxy(kubernetes, seed=0) as proxy:
        kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", proxy.url, user)
        agent.configure(kubernetes={"kubeconfig": kubeconfig})
        yield proxy


def test_the_watch_alone_sets_a_fence_and_only_a_read_lifts_it(
    cloud, kubernetes, agent, cards, name, proxy
):
    with agent.running():
        annotate(kubernetes, name, ONE)
        until(lambda: cloud.fences(name).get(ONE, {}).get("effective"))
        with failing_reads(proxy):
            annotate(kubernetes, name, TWO)
            until(lambda: cards() == 0)
        until(lambda: cards() == 1)
        assert until(lambda: list(cloud.fences(name)) == [TWO])


@pytest.mark.parametrize(("typos", "left"), [([], [TWO]), (["b1:00"], [ONE, TWO])])
def test_the_watch_does_not_lift_a_fence_that_it_has_set(
    cloud, kubernetes, agent, cards, name, proxy, typos, left
):
    with agent.running():
        cloud.wait_until_synced(name)
        with failing_reads(proxy):
            annotate(kubernetes, name, ONE)
            until(lambda: cards() == 1)
            annotate(kubernetes, name, TWO, *typos)
            until(lambda: agent.api.metric("gpu_fence_effective", pci_address=TWO))
            assert cards() == 0
        until(lambda: sorted(cloud.fences(name)) == left)
        until(lambda: cards() == 2 - len(left))


def test_a_fence_by_hand_reaches_placement_while_kubernetes_hangs(cloud, agent, cards, name):
    agent.configure(kubernetes={"timeout": 120})
    with agent.running(), ThreadPoolExecutor(1) as threads:
        cloud.wait_until_synced(name)
        with cloud.kubernetes.frozen():
            answer = threads.submit(agent.api.call, "PUT", f"/v1/fences/{ONE}", {"reason": "fan"})
            until(lambda: cards() == 1)
        assert answer.result().status == 200
        assert cloud.fences(name)[ONE]["effective"]
