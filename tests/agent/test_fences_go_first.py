"""Taking a card out of scheduling waits for no other card, and for no read of the Hypervisor."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from lab import faults
from lab.servers.faulty import FaultyProxy
from lab.servers.scripted import write_kubeconfig
from lab.waiting import until
from node_agent.model.hypervisor import FENCE_ANNOTATION

pytestmark = pytest.mark.slow

A2, ONE, TWO = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"


@pytest.fixture
def cards(placement, agent, name):
    """No resync comes in time to help."""
    agent.configure(discovery={"interval": 3600}, health={"grace": 0.5, "interval": 1})
    agent.json("sync")
    return lambda: len(placement.candidates(name, "CUSTOM_PCI_10DE_20F1:1"))


def driver_of(agent, card):
    devices = agent.api.call("GET", "/v1/gpus").json["gpuDevices"]
    return next(each["driver"] for each in devices if each["pciAddress"] == card)


def test_a_poll_and_the_end_of_a_grace_read_only_the_dead_card(cloud, agent, mixed, cards, name):
    with agent.running():
        cloud.wait_until_synced(name)
        time.sleep(3)  # The start's own scans are whole.
        mixed.bind(A2, "unannounced")
        faults.fall_off_bus(mixed, ONE)
        until(lambda: cards() == 1)
        assert driver_of(agent, A2) == "nvidia"
        agent.hang_up()
        until(lambda: driver_of(agent, A2) == "unannounced")


def test_events_on_one_card_do_not_hide_the_death_of_another(cloud, agent, mixed, cards, name):
    def is_fenced_amid_events():
        agent.uevent(device=TWO)
        return cards() == 1

    with agent.running():
        cloud.wait_until_synced(name)
        faults.fall_off_bus(mixed, ONE)
        until(is_fenced_amid_events)


def test_the_watch_alone_sets_a_fence_and_only_a_read_lifts_it(
    cloud, kubernetes, agent, cards, name, tmp_path
):
    def annotate(*fenced):
        value = json.dumps(dict.fromkeys(fenced, "fan"))
        kubernetes.merge(
            kubernetes.path(name), {"metadata": {"annotations": {FENCE_ANNOTATION: value}}}
        )

    user = yaml.safe_load(kubernetes.kubeconfig.read_text())["users"][0]["user"]
    with FaultyProxy(kubernetes, seed=0) as proxy:
        kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", proxy.url, user)
        agent.configure(kubernetes={"kubeconfig": kubeconfig})
        with agent.running():
            annotate(ONE)
            until(lambda: cloud.fences(name).get(ONE, {}).get("effective"))
            time.sleep(2)  # The watch is open by now, and the proxy leaves it so.
            proxy.only = ("5xx",)
            proxy.share = 1
            annotate(TWO)
            until(lambda: cards() == 0)
            proxy.share = 0
            until(lambda: cards() == 1)
            assert until(lambda: list(cloud.fences(name)) == [TWO])


def test_a_fence_by_hand_reaches_placement_while_kubernetes_hangs(cloud, agent, cards, name):
    agent.configure(kubernetes={"timeout": 120})
    with agent.running(), ThreadPoolExecutor(1) as threads:
        cloud.wait_until_synced(name)
        with cloud.kubernetes.frozen():
            answer = threads.submit(agent.api.call, "PUT", f"/v1/fences/{ONE}", {"reason": "fan"})
            until(lambda: cards() == 1)
        assert answer.result().status == 200
        assert cloud.fences(name)[ONE]["effective"]
