"""The device plugins' answers, and requests that a real kubelet would not make."""

import contextlib
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import yaml

from lab import faults, guests, hosts, paths
from lab.agent import Agent, in_process
from lab.fabric.boards import Hgx
from lab.node.stand_in import StandInKubelet
from lab.waiting import until
from node_agent.features.kubelet.source import PodSource

A100, ONE, OTHER, A2 = "gpu.c5c3.io/10de_20f1", "0000:b1:00.0", "0000:ca:00.0", "0000:17:00.0"
TOPOLOGY, MDEVS = "nvidia.com/gpu-topo", "gpu.c5c3.io/nvidia-746"
INVALID, REFUSED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION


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


def refusal(call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments)
    return caught.value.code(), caught.value.details()


def group(host, address):
    return (host.path(address) / "iommu_group").resolve().name


def test_vfio_units_are_groups_and_follow_the_host(kubelet, serving, mixed):
    mixed.add(
        "0000:b1:00.1", "10de:1aef", "040300", driver="vfio-pci", group=int(group(mixed, ONE))
    )
    mixed.write(mixed.path(ONE) / "vfio-dev/vfio7")
    mixed.write(mixed.root / "dev/vfio/devices", vfio7="")
    agent = serving(mixed, "vfio", resource_names="nvidia-746=nvidia.com/a2-4q")
    agent.configure(libvirt={"enabled": True})
    agent.set_guests(guests.domain("g", "0000:e3:00.0", running=False))
    with agent.running():
        cards, vgpus = kubelet.plugin(A100), kubelet.plugin("nvidia.com/a2-4q")
        assert [node.id for node in cards.devices[ONE].topology.nodes] == [1]
        assert cards.allocate(ONE) == (
            {"PCI_RESOURCE_GPU_C5C3_IO_10DE_20F1": ONE},
            [
                "/dev/vfio/vfio",
                f"/dev/vfio/{group(mixed, ONE)}",
                "/dev/iommu",
                "/dev/vfio/devices/vfio7",
            ],
        )
        assert vgpus.allocate(hosts.MDEV)[0] == {"MDEV_PCI_RESOURCE_NVIDIA_COM_A2-4Q": hosts.MDEV}
        for ids in ((ONE, "0000:b1:00.1"), (ONE, ONE), (), ("\n$(reboot)",)):
            assert refusal(cards.allocate, *ids)[0] == INVALID
        assert refusal(cards.prefer, 3)[0] == INVALID

        kubelet.pods["vm"] = A100, [ONE]
        assert "default/vm" in agent.command("decommission").stderr
        assert agent.json("fence", OTHER, "--reason", "why")["fence"]["method"] == "kubelet"
        until(lambda: cards.healthy == {ONE})
        assert refusal(cards.allocate, OTHER)[0] == REFUSED
        agent.json("unfence", OTHER)
        until(lambda: cards.healthy == {ONE, OTHER})

        mixed.bind("0000:b1:00.1", "snd_hda_intel")
        mixed.add("0000:e3:00.0", "10de:2331", driver="vfio-pci", numa=-1)
        (vf,) = hosts.add_l40s(mixed, "0000:26:00.0", vfs=1)
        mixed.add_vendor_vfio(vf, hosts.L40S_TYPES, current=1155)
        mixed.write(mixed.root / "dev/vfio", **{group(mixed, vf): ""})
        agent.announce_change()
        until(lambda: cards.healthy == {OTHER})
        assert kubelet.plugin("gpu.c5c3.io/10de_26b9_1155").healthy == {vf}
        (guests_card,) = kubelet.plugin("gpu.c5c3.io/10de_2331").devices.values()
        assert (guests_card.health, guests_card.HasField("topology")) == ("Unhealthy", False)
        assert agent.api.metric("kubelet_devices", resource=A100, health="Unhealthy") == 1

        lists = cards.lists
        agent.api.call("GET", "/v1/gpus")
        assert cards.lists == lists
        kubelet.restart()
        assert kubelet.plugin(A100).healthy == {OTHER}
    assert "on a host driver" in agent.log()
    assert "Traceback" not in agent.log()


def test_kubevirts_configuration_names_the_resources_and_spares_the_mdevs(serving, mixed):
    agent = serving(mixed, "", resource_names="10DE:20F1=nvidia.com/a100")
    external = {"externalResourceProvider": True}
    done = agent.command("generate", "kubevirt")
    configuration = yaml.safe_load(done.stdout)
    assert configuration["mediatedDevicesConfiguration"] == {"enabled": False}
    assert "DisableMDEVConfiguration" in done.stderr
    assert configuration["permittedHostDevices"] == {
        "pciHostDevices": [
            {"pciVendorSelector": "10DE:20F1", "resourceName": "nvidia.com/a100", **external}
        ],
        "mediatedDevices": [
            {
                "mdevNameSelector": "NVIDIA A2-4Q",
                "resourceName": "gpu.c5c3.io/nvidia-746",
                **external,
            }
        ],
    }
    agent.configure(kubelet={"resource_names": "10de:20f1=kubernetes.io/a100"})
    assert "is not of the form" in agent.command("generate", "kubevirt").stderr


def test_the_topology_plugin_picks_by_links_and_names_gpus_safely(kubelet, serving, host):
    hosts.add_switched_cards(host, "nvidia")
    uuid, pair = "GPU-" + hosts.MDEV, ["0000:13:00.0", "0000:14:00.0"]
    for address, said in zip(pair, (uuid, "GPU-????????-????"), strict=True):
        folder = host.root / "proc/driver/nvidia/gpus" / address
        host.write(folder, information=f"Model: \t\t A100\nGPU UUID: \t {said}")
    with serving(host, "vfio,topology").running():
        plugin = kubelet.plugin(TOPOLOGY)
        assert (plugin.prefer(2), plugin.prefer(1)) == (pair, ["0000:81:00.0"])
        assert plugin.prefer(2, "0000:21:00.0") == ["0000:17:00.0", "0000:21:00.0"]
        assert plugin.allocate(*pair) == (
            {"NVIDIA_VISIBLE_DEVICES": f"{uuid},00000000:14:00.0"},
            [],
        )
        assert list(kubelet.plugins) == [TOPOLOGY]


def test_no_gpu_has_two_owners(kubelet, serving, mixed, tmp_path):
    mixed.remove(OTHER)
    board, nova_conf = Hgx(mixed, tmp_path / "board"), tmp_path / "nova.conf"
    agent = serving(mixed, "vfio,fabric")
    agent.configure(fabric=board.settings, nova={"config_files": nova_conf})

    def refused(*words):
        done = agent.command("run")
        return done.returncode == 2 and all(each in done.stderr for each in words)

    nova_conf.write_text("")
    assert refused("0000:53:00.0 would be offered by the vfio plugin and the fabric plugin")
    agent.configure(kubelet={"vfio_gpus": f"{A2},{ONE}"})
    nova_conf.write_text("[devices]\nenabled_mdev_types = nvidia-746\n")
    assert refused(f"{A2} would be offered by the vfio plugin and Nova", "vfio_gpus")
    nova_conf.write_text("")
    with agent.running():
        cards = kubelet.plugin(A100)
        nova_conf.write_text(f"[pci]\ndevice_spec = {json.dumps({'address': ONE})}\n")
        agent.hang_up()
        until(lambda: not cards.devices)
        assert ("GPU_HAS_TWO_OWNERS", ONE) in [(f["code"], f["device"]) for f in agent.findings()]
        nova_conf.write_text("[pci")
        agent.hang_up()
        until(lambda: cards.devices)
        assert "nova.conf cannot be followed" in refusal(cards.allocate, ONE)[1]


def test_the_agents_own_providers_give_way_to_a_plugin(kubelet, agent, placement, name):
    agent.configure(kubelet=kubelet.settings | {"plugins": "vfio", "vfio_gpus": ONE})
    agent.json("sync")
    whole = {each for each in placement.names(name) if ":" in each}
    assert whole == {f"{name}_{OTHER.upper()}"}


@pytest.mark.slow
def test_partitions_are_withdrawn_at_once_and_released_by_the_kubelets_list(
    kubelet, serving, host, tmp_path
):
    board, agent = Hgx(host, tmp_path / "board", "a100"), serving(host, "fabric")
    agent.configure(fabric=board.settings)
    with agent.running():
        by_size = {n: kubelet.plugin(f"nvidia.com/gpu-a100-{n}x") for n in (1, 2, 4, 8, 16)}
        eights = by_size[8]
        assert eights.prefer(2, "partition-3") == ["partition-3", "partition-4"]
        assert refusal(eights.allocate, "partition-1", "partition-3")[0] == REFUSED
        board.fail("-a", 0, takesEffect=True)
        board.fail("-a", -10)
        assert "NVLink error" in refusal(by_size[1].allocate, "partition-33", "partition-34")[1]
        assert board.active == set()

        def race(size, number):
            try:
                return size, number, by_size[size].allocate(f"partition-{number}")
            except grpc.RpcError as error:
                return None if error.code() == REFUSED else error

        with ThreadPoolExecutor() as pool:
            ((size, won, allocation),) = filter(None, pool.map(race, (8, 8, 4, 2), (1, 3, 7, 11)))
        resource = f"nvidia.com/gpu-a100-{size}x"
        kubelet.pods["winner"] = resource, [f"partition-{won}"]
        assert allocation[0] == {
            f"PCI_RESOURCE_NVIDIA_COM_GPU-A100-{size}X": ",".join(board.gpus(won))
        }
        assert set(allocation[1][1:]) == {
            f"/dev/vfio/{group(host, gpu)}" for gpu in board.gpus(won)
        }
        until(lambda: "partition-19" not in by_size[1].healthy and not by_size[16].healthy)
        assert (board.active, f"partition-{won}" in by_size[size].healthy) == ({won}, True)

        def partition():
            return agent.api.call("GET", "/v1/fabric/partitions").json["partitions"][won]

        until(lambda: partition()["holder"]["name"] == "default/winner")
        # A kubelet that has just started lists no pods, though they run.
        pods = kubelet.pods
        kubelet.__exit__()
        kubelet.pods = {}
        kubelet.__enter__()
        until(lambda: partition()["state"] == "Active")
        kubelet.pods = pods
        until(lambda: partition()["state"] == "Allocated")
        # A pod that is deleted by force leaves the list before its VM has stopped.
        host.write(board.addresses[1], enable=1)
        kubelet.pods = {}
        time.sleep(3.5)
        assert (partition()["state"], board.active) == ("Allocated", {won})
        host.write(board.addresses[1], enable=0)
        agent.api.call("POST", "/v1/fabric/recover")
        assert board.active == set()
        until(lambda: kubelet.plugin("nvidia.com/gpu-a100-16x").healthy)


def test_for_kubevirt_a_pod_takes_the_gpus_of_one_partition(kubelet, serving, host, tmp_path):
    board, agent = Hgx(host, tmp_path / "board"), serving(host, "fabric", fabric_mode="gpu")
    agent.configure(fabric=board.settings | {"interval": 0.2})
    devices = agent.json("generate", "kubevirt")["permittedHostDevices"]["pciHostDevices"]
    assert [each["resourceName"] for each in devices] == ["nvidia.com/gpu-h200"]
    with agent.running():
        plugin = kubelet.plugin("nvidia.com/gpu-h200")
        assert plugin.prefer(2, board.addresses[8]) == board.gpus(6)
        assert "sizes are 1, 2, 4, 8" in refusal(plugin.prefer, 3)[1]
        odd = refusal(plugin.allocate, board.addresses[1], board.addresses[2])
        assert (odd[0], "no NVSwitch partition" in odd[1], board.changes) == (REFUSED, True, [])
        # An init container's devices are allocated again for the next container.
        assert plugin.allocate(*board.gpus(6)) == plugin.allocate(*board.gpus(6))
        kubelet.pods["vm"] = "nvidia.com/gpu-h200", board.gpus(6)
        assert (plugin.prefer(2, among=board.gpus(1) + board.gpus(5)), board.changes) == (
            board.gpus(5),
            ["-a 6"],
        )
        # The kubelet has these to give again before the agent has seen their pod end.
        assert plugin.prefer(4, among=board.gpus(2)) == board.gpus(2)
        agent.api.call("PUT", "/v1/fabric/partitions/4")
        assert refusal(plugin.allocate, *board.gpus(4))[0] == REFUSED
        agent.api.call("DELETE", "/v1/fabric/partitions/4")
        faults.fall_off_bus(host, board.addresses[1])
        agent.announce_change()
        until(lambda: len(plugin.healthy) == 7)
        board.set(running=False)
        until(lambda: plugin.healthy == set(board.gpus(6)))


def test_after_a_reboot_a_pod_gets_its_partition_without_an_allocate(
    kubelet, serving, host, tmp_path
):
    board, agent = Hgx(host, tmp_path / "board"), serving(host, "fabric")
    agent.configure(fabric=board.settings)
    agent.json("fabric", "list")
    kubelet.pods["survivor"] = "nvidia.com/gpu-h200-4x", ["partition-1"]
    with agent.running():
        plugin = kubelet.plugin("nvidia.com/gpu-h200-4x")
        assert (plugin.options().pre_start_required, "partition-1" in plugin.healthy) == (
            True,
            True,
        )
        assert not kubelet.plugin("nvidia.com/gpu-h200-8x").healthy
        plugin.before_start("partition-1")
        plugin.before_start("partition-1")
        assert board.changes == ["-a 1"]


def test_vfio_offers_no_gpu_that_may_be_a_guests_or_is_linked_to_others(
    kubelet, serving, host, tmp_path
):
    board, agent = Hgx(host, tmp_path / "board"), serving(host, "vfio", topology_gpus="ff:00.0")
    agent.configure(fabric=board.settings, libvirt={"enabled": True})
    agent.set_guests()
    agent.json("fabric", "activate", "--partition", 1)
    (node := agent.config.with_name("node.xml")).unlink()
    with agent.running():
        plugin = kubelet.plugin("gpu.c5c3.io/10de_2335")
        assert "the guests are unknown" in refusal(plugin.allocate, board.addresses[8])[1]
        node.write_text("<node/>")
        until(lambda: plugin.healthy == set(board.gpus(2)))
    assert "names 0000:ff:00.0, which is no GPU here" in agent.log()


def test_a_gpu_that_only_an_init_container_has_is_held(kubelet, serving, mixed, tmp_path):
    agent = serving(mixed, "vfio")

    def refusal_to_decommission():
        return agent.command("decommission", "--dry-run").stderr

    kubelet.pods["both"] = A100, [ONE]
    kubelet.init_containers = {"both": (A100, [OTHER]), "early": (MDEVS, [hosts.MDEV])}
    kubelet.write_checkpoint()
    error = refusal_to_decommission()
    assert f"{OTHER} is held by the pod default/both" in error
    assert f"{A2} is held by the pod uid-of-early" in error
    # The checkpoint still has a pod that is gone, but the kubelet has removed its folder.
    (tmp_path / "kubelet/pods/uid-of-both").mkdir(parents=True)
    error = refusal_to_decommission()
    assert (OTHER in error, A2 in error) == (True, False)
    kubelet.checkpoint.write_text('{"Data": {"Entries": []}}')
    assert f"{kubelet.checkpoint} cannot be read" in refusal_to_decommission()


def test_the_checkpoint_bridges_a_restart_and_keeps_no_pod_that_has_ended(
    kubelet, serving, host, tmp_path
):
    listener = tmp_path / "kubelet/pod-resources/kubelet.sock"
    with contextlib.closing(in_process(serving(host, "vfio").config)) as agent:
        source = agent.part(PodSource)

        def holders():
            source.read_anew()
            return [(each.pod, *each.ids) for each in source.read().devices]

        kubelet.pods, kubelet.init_containers = {"vm": (A100, [ONE])}, {"vm": (A100, [OTHER])}
        kubelet.write_checkpoint()
        both = [("default/vm", ONE), ("default/vm", OTHER)]
        assert holders() == both
        pods, kubelet.pods = kubelet.pods, {}
        os.utime(listener, (0, 0))  # A new run of the kubelet, which lists no pods yet.
        assert holders() == both
        kubelet.pods = pods
        assert holders() == both
        kubelet.pods = {}
        assert holders() == []
        os.utime(listener, (1, 1))
        assert holders() == []


def test_systemd_starts_the_kubelet_after_the_agent():
    drop_in = (paths.PROJECT / "systemd/drop-ins/kubelet.conf").read_text()
    assert re.findall(r"^(\w+)=kubelet.service$", drop_in, re.M) == ["Before"]
