import contextlib
import os

import pytest

from lab import guests, hosts
from lab.waiting import until


@pytest.fixture
def define(libvirtd):
    names = []

    def add(name, *devices):
        with contextlib.closing(libvirtd.connect()) as connection:
            connection.defineXML(guests.domain(name, *devices, kind="qemu"))
        names.append(name)

    yield add
    with contextlib.closing(libvirtd.connect()) as connection:
        for name in names:
            connection.lookupByName(name).undefine()


@pytest.fixture
def details(kubernetes, name):
    return lambda: kubernetes.hypervisor(name).get("status", {}).get("gpu", {})


def holders(details):
    return {guest["name"] for guest in details.get("guests", ())}


@pytest.mark.parametrize("transport", ["socket_uri", "tcp_uri"])
def test_the_qemu_driver_is_read(libvirtd, define, kubernetes, agent, name, transport):
    define("whole", "0000:b1:00.0")
    define("shared", hosts.MDEV)
    agent.configure(libvirt={"uri": getattr(libvirtd, transport)})

    assert agent.json("sync")["warnings"] == []

    status = kubernetes.hypervisor(name)["status"]
    found = status["gpu"]["libvirt"]
    with contextlib.closing(libvirtd.connect()) as connection:
        major, minor, _ = map(int, found["version"].split("."))
        assert connection.getLibVersion() // 1000 == major * 1000 + minor
    assert found["backend"] == "qemu"
    assert found["hypervisorVersion"]
    assert found["cells"][0]["cpus"] > 0
    assert holders(status["gpu"]) == {"whole", "shared"}
    assert {"hostdev", "vgpu"} <= set(status["domainCapabilities"]["supportedDevices"])
    assert status["domainCapabilities"]["hypervisorType"] in ("qemu", "kvm")


def test_node_devices_agree_with_this_machines_sysfs(libvirtd, agent):
    first = f"/sys/bus/pci/devices/{min(os.listdir('/sys/bus/pci/devices'))}"
    with open(f"{first}/vendor") as vendor, open(f"{first}/device") as product:
        ids = f"{vendor.read().strip()}:{product.read().strip()}"
    agent.configure(libvirt={"uri": libvirtd.tcp_uri}, discovery={"sysroot": None, "include": ids})
    found = agent.json("discover")
    fields = ("pciAddress", "vendorId", "productId")
    gpus, devices = (
        {tuple(map(d.get, fields)) for d in found[k]} for k in ("gpuDevices", "nodeDevices")
    )
    assert gpus
    assert gpus <= devices


def test_events_arrive_also_after_libvirtd_restarts(cloud, libvirtd, define, agent, details, name):
    agent.configure(libvirt={"uri": libvirtd.socket_uri}, discovery={"interval": 3600})
    with agent.running():
        until(lambda: details().get("guestsKnown"))
        define("first", "0000:b1:00.0")
        until(lambda: holders(details()) == {"first"})

        with libvirtd.stopped():
            until(lambda: not details()["guestsKnown"])
            assert holders(details()) == {"first"}
            assert cloud.conditions(name)["GPUDiscovered"]["reason"] == "LibvirtUnreachable"
        until(lambda: details()["guestsKnown"])
        define("second", "0000:ca:00.0")
        until(lambda: holders(details()) == {"first", "second"})


def test_a_node_device_event_brings_a_scan(libvirtd, agent, mixed, details):
    """This uses a storage adapter, the only kind of node device that the test driver creates."""
    uri = f"test+tcp://127.0.0.1:{libvirtd.port}/default"
    agent.configure(libvirt={"uri": uri}, discovery={"interval": 3600})
    adapter = (
        "<device><parent>scsi_host1</parent><capability type='scsi_host'>"
        "<capability type='fc_host'><wwnn>2000000012341234</wwnn><wwpn>1000000012341234</wwpn>"
        "</capability></capability></device>"
    )
    with agent.running(), contextlib.closing(libvirtd.connect(uri)) as connection:
        until(lambda: details().get("guestsKnown"))
        hosts.add_a100(mixed, "0000:e3:00.0")
        connection.nodeDeviceCreateXML(adapter)
        until(lambda: details()["count"] == 4)


def test_a_libvirtd_that_hangs_holds_up_nothing(
    libvirtd, define, kubernetes, agent, mixed, details, name
):
    define("first", "0000:b1:00.0")
    agent.configure(libvirt={"uri": libvirtd.tcp_uri})
    agent.json("sync")
    capabilities = kubernetes.hypervisor(name)["status"]["domainCapabilities"]
    agent.configure(libvirt={"timeout": 1}, discovery={"interval": 3600})
    with contextlib.ExitStack() as stack:
        with libvirtd.frozen():
            assert "no answer within 1 s" in agent.json("discover")["warnings"][0]
            stack.enter_context(agent.running())
            hosts.add_a100(mixed, "0000:e3:00.0")
            agent.hang_up()
            until(lambda: details()["count"] == 4)
            assert (details()["guestsKnown"], holders(details())) == (False, {"first"})
            assert kubernetes.hypervisor(name)["status"]["domainCapabilities"] == capabilities
        until(lambda: details()["guestsKnown"])


def test_cloud_hypervisor_has_no_vgpu_trait_even_while_it_is_down(placement, agent, name, tmp_path):
    agent.configure(libvirt={"uri": f"ch+unix:///system?socket={tmp_path}/absent"})
    agent.json("sync")
    assert hosts.MIXED_TRAITS - placement.traits(name) == {"CUSTOM_VGPU_CAPABLE"}
