"""Tests of reading libvirt, against its own test driver."""

import gc

import libvirt

from lab import guests, hosts
from lab.waiting import until
from node_agent.host.libvirt.source import LibvirtSource
from node_agent.model.virt import LibvirtStatus
from node_agent.policy.classify import GpuRules

DEFINED_ONLY = "7c0e5d1a-0000-4000-8000-000000000001"
UNKNOWN = "7c0e5d1a-0000-4000-8000-000000000002"


def test_discover_tells_which_guest_holds_which_gpu(mixed, discover, tmp_path):
    mixed.add("0000:ca:00.1", "10de:22ba", "040300")
    parts = (
        guests.mdev_node_device(DEFINED_ONLY, "nvidia-746", "0000:17:00.5"),
        guests.domain("vgpu", hosts.MDEV),
        guests.domain("whole & off", "0000:b1:00.0", running=False),
        guests.domain("vf and audio", "0000:17:01.0", "0000:ca:00.1"),
        guests.domain("waiting", DEFINED_ONLY, UNKNOWN, running=False),
        guests.domain("nic only", "0000:02:00.0"),
    )
    uri = guests.driver_uri(tmp_path / "node.xml", parts)

    found = discover(mixed, f"[libvirt]\nuri = {uri}\n")["gpu"]

    assert found["guestsKnown"] is True
    assert {
        guest["name"]: (guest["running"], [device.get("gpu") for device in guest["devices"]])
        for guest in found["guests"]
    } == {
        "vgpu": (True, ["0000:17:00.0"]),
        "whole & off": (False, ["0000:b1:00.0"]),
        "vf and audio": (True, ["0000:17:00.0", "0000:ca:00.0"]),
        "waiting": (False, ["0000:17:00.0", None]),
    }


def test_node_devices_are_those_of_gpus(mixed, discover, tmp_path):
    kinds = (
        "<numa node='1'/><capability type='mdev_types'><type id='t-1'><deviceAPI>vfio-pci"
        "</deviceAPI><availableInstances>3</availableInstances></type></capability>"
    )
    parts = (
        guests.pci_node_device("0000:b1:00.0", "10de:20f1", extra=kinds),
        guests.pci_node_device("0000:02:00.0", "15b3:101d", "020000"),
    )
    found = discover(mixed, f"[libvirt]\nuri = {guests.driver_uri(tmp_path / 'n.xml', parts)}\n")
    assert found["nodeDevices"] == [
        {
            "pciAddress": "0000:b1:00.0",
            "vendorId": "10de",
            "productId": "20f1",
            "numaNode": 1,
            "availableInstances": {"t-1": 3},
        }
    ]


def test_without_libvirt_the_guests_are_unknown_and_not_none(mixed, discover, tmp_path):
    replay = discover(mixed)
    failed = discover(mixed, f"[libvirt]\nuri = test://{tmp_path}/absent.xml\n")
    for found in (replay, failed):
        assert found["gpu"]["guestsKnown"] is False
        assert "guests" not in found["gpu"]
    assert failed["gpuDevices"] == replay["gpuDevices"]
    assert replay["warnings"] == []
    assert "[libvirt] uri" in failed["warnings"][0]


def test_whichever_uri_answers_is_used_and_if_both_do_every_guest_counts(tmp_path):
    one, other = tmp_path / "one.xml", tmp_path / "other.xml"
    source = LibvirtSource([f"test://{one}", guests.driver_uri(other, [guests.domain("b")])])
    assert [guest.name for guest in source.read(GpuRules()).view.guests] == ["b"]

    guests.driver_uri(one, [guests.domain("a")])
    source.close()
    both = source.read(GpuRules()).view
    assert {guest.name for guest in both.guests} == {"a", "b"}

    one.unlink()
    source.close()
    reading = source.read(GpuRules())
    assert (reading.status, reading.view) == (LibvirtStatus.UNREACHABLE, both)


def test_a_closed_connection_is_freed(tmp_path):
    def connections():
        gc.collect()
        return sum(type(each) is libvirt.virConnect for each in gc.get_objects())

    source = LibvirtSource([guests.driver_uri(tmp_path / "node.xml", [])], on_event=lambda: None)
    before = connections()
    for _ in range(3):
        assert source.read(GpuRules()).status is LibvirtStatus.CONNECTED
        source.close()
    until(lambda: connections() <= before)  # libvirt's event loop frees the callbacks.


def test_cloud_hypervisor_without_domain_capabilities(shared, mixed, discover, monkeypatch):
    """Debian's libvirt has no such driver, so its test driver gives that driver's answers."""
    capabilities = (shared / "samples/libvirt/ch-capabilities.xml").read_text()
    monkeypatch.setattr(libvirt.virConnect, "getType", lambda _: "CH")
    monkeypatch.setattr(libvirt.virConnect, "getCapabilities", lambda _: capabilities)

    found = discover(mixed, "[libvirt]\nuri = test:///default\n")

    assert found["gpu"]["libvirt"]["backend"] == "ch"
    assert len(found["gpu"]["libvirt"]["cells"]) == 4
    assert found["domainCapabilities"]["hypervisorType"] == "ch"
    assert found["warnings"] == []


def test_node_devices_come_back_after_their_daemon_has_restarted(tmp_path, monkeypatch):
    device = guests.pci_node_device("0000:b1:00.0", "10de:20f1")
    source = LibvirtSource([guests.driver_uri(tmp_path / "node.xml", [device])])
    list_devices, served, cut_off = libvirt.virConnect.listAllDevices, [], []

    def as_with_modular_daemons(connection, flags):
        if connection in cut_off or cut_off == ["all"]:
            raise libvirt.libvirtError("internal error: client socket is closed")
        served.append(connection)
        return list_devices(connection, flags)

    monkeypatch.setattr(libvirt.virConnect, "listAllDevices", as_with_modular_daemons)
    assert len(source.read(GpuRules()).view.pci_devices) == 1
    cut_off[:] = served
    assert len(source.read(GpuRules()).view.pci_devices) == 1
    cut_off[:] = ["all"]
    reading = source.read(GpuRules())
    assert (reading.status, reading.view.pci_devices) == (LibvirtStatus.CONNECTED, None)


def test_the_vfs_of_a_card_that_is_included_by_its_id_are_listed_too(host, discover, tmp_path):
    for address, ids in (("0000:84:00.0", "8086:10c9"), ("0000:85:00.0", "8086:1572")):
        host.add(address, ids, "020000", sriov_totalvfs=2)
        for vf in host.add_vfs(address, 2):
            host.write(vf, device="0x10ca")
    uri = guests.driver_uri(tmp_path / "node.xml", reversed(guests.node_devices(host)))
    found = discover(host, f"[libvirt]\nuri = {uri}\n[discovery]\ninclude = 8086:10c9\n")
    assert [device["pciAddress"][:7] for device in found["nodeDevices"]] == ["0000:84"] * 3
