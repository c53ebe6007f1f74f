"""What the plugins offer, and when the service is ready, while a host is still booting."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import hosts
from lab.agent import Agent
from lab.fabric.boards import Hgx
from lab.node.stand_in import StandInKubelet
from lab.waiting import until

A100, ONE, OTHER = "gpu.c5c3.io/10de_20f1", "0000:b1:00.0", "0000:ca:00.0"


@pytest.fixture
def kubelet(tmp_path):
    with StandInKubelet(tmp_path / "kubelet") as running:
        yield running


@pytest.fixture
def serving(kubelet, tmp_path):
    def make(host, plugins, **options):
        agent = Agent(tmp_path / "agent", "node", host.root, None, None)
        agent.configure(
            kubelet=kubelet.settings | {"plugins": plugins, **options},
            libvirt={"enabled": False},
            health={"grace": 0, "hold_down": 0},
        )
        return agent

    return make


@pytest.fixture
def booting(kubelet):
    """Stop the kubelet, and leave the checkpoint of these pods behind."""

    def stop(**pods):
        kubelet.pods, kubelet.init_containers = pods, {}
        kubelet.write_checkpoint()
        kubelet.__exit__()
        kubelet.pods, kubelet.init_containers = {}, None

    return stop


def test_at_boot_pods_get_their_devices_back_though_no_server_answers(
    kubelet, serving, booting, host, tmp_path
):
    board, halves = Hgx(host, tmp_path / "board"), "nvidia.com/gpu-h200-4x"
    for address in (ONE, "0000:e3:00.0"):
        hosts.add_a100(host, address)
    agent = serving(host, "vfio,fabric", vfio_gpus=f"{ONE},0000:e3:00.0")
    agent.configure(fabric=board.settings | {"timeout": 600})
    agent.json("fabric", "list")
    board.program.write_text("#!/bin/sh\nexec sleep 20\n")
    booting(card=(A100, [ONE]), linked=(halves, ["partition-2"]))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        agent.configure(
            libvirt={"enabled": True, "uri": f"test+tcp://{address}/default", "timeout": 600},
            health={"dcgm_url": f"http://{address}/metrics"},
        )
        with agent.running():
            assert len(list(kubelet.checkpoint.parent.glob("node-agent-*.sock"))) == 5
            kubelet.__enter__()
            assert kubelet.plugin(A100).healthy == {ONE}
            assert kubelet.plugin(halves).healthy == {"partition-2"}
            until(lambda: len(kubelet.plugins) == 5)
            assert set(list(kubelet.plugins)[:2]) == {A100, halves}


def test_at_boot_the_kubelet_is_held_back_for_a_card_that_is_bound_late(
    kubelet, serving, booting, mixed
):
    agent = serving(mixed, "vfio")
    mixed.bind(ONE, "nouveau")
    booting(card=(A100, [ONE]), foreign=("example.org/nic", ["eth9"]))

    def bind_late():
        until(lambda: list(kubelet.checkpoint.parent.glob("node-agent-*.sock")))
        time.sleep(0.5)
        mixed.bind(ONE, "vfio-pci")
        agent.announce_change()

    with ThreadPoolExecutor() as pool:
        binding = pool.submit(bind_late)
        with agent.running():
            kubelet.__enter__()
            assert kubelet.plugin(A100).healthy == {ONE, OTHER}
            binding.result()
    assert "may be rejected" not in agent.log()
