import pytest

from lab import guests, hosts
from node_agent.host.libvirt import documents
from node_agent.model.pci import PciAddress
from node_agent.model.virt import DomainCapabilities, MdevNodeDevice, NumaCell


@pytest.fixture
def sample(shared):
    return lambda name: (shared / "samples/libvirt" / f"{name}.xml").read_text()


def test_cloud_hypervisors_documents(sample):
    cells = documents.parse_cells(sample("ch-capabilities"))
    guest = documents.parse_guest([sample("ch-nova-domain")], running=True)

    assert (len(cells), cells[0]) == (4, NumaCell(0, 64, 1031702))
    assert documents.parse_host_kind(sample("ch-capabilities")).arch == "x86_64"
    assert documents.parse_domain_capabilities(sample("ch-domcapabilities")) == DomainCapabilities(
        "x86_64", "ch", ("video",), ("host-passthrough",), ()
    )
    assert (guest.name, guest.pci_devices, guest.mdevs) == ("instance-12345-abc", set(), set())


def test_qemus_domain_capabilities(sample):
    found = documents.parse_domain_capabilities(sample("qemu-domcapabilities"))
    assert found.hypervisor_type == "kvm"
    assert found.cpu_modes == ("host-passthrough", "maximum", "host-model", "custom")
    assert {"hostdev", "video"} <= set(found.devices)
    assert "redirdev" not in found.devices
    assert {"sgx", "sev"} & set(found.features) == {"sgx"}


def test_a_guest_holds_the_devices_of_its_live_and_its_next_definition():
    both = [guests.domain("a", "10001:b1:00.0"), guests.domain("a", hosts.MDEV.upper())]
    guest = documents.parse_guest(both, running=True)
    assert guest.pci_devices == {PciAddress.parse("10001:b1:00.0")}
    assert guest.mdevs == {hosts.MDEV}


@pytest.mark.parametrize(
    ("argument", "held"),
    [
        ("vfio-pci,host=b1:00.0,addr=0x5", "0000:b1:00.0"),
        ("vfio-pci,sysfsdev=/sys/bus/pci/devices/0001:b1:00.4", "0001:b1:00.4"),
        (f"vfio-pci,sysfsdev=/sys/bus/mdev/devices/{hosts.MDEV}", hosts.MDEV),
        (f"vfio-pci,sysfsdev=/sys/devices/pci0000:17/0000:17:00.4/{hosts.MDEV}/", hosts.MDEV),
        ("vfio-pci,host=41:0.0", "0000:41:00.0"),
        ("vfio-pci-nohotplug,host=0:5:0.1,romfile=/roms/0000:06:00.0", "0000:05:00.1"),
        (f"vfio-pci,host=0000:41:00.4,vf-token={hosts.MDEV}", "0000:41:00.4"),
        (f"vfio-pci,id=a{hosts.MDEV},host=41:00.4", "0000:41:00.4"),
        (f'{{"driver": "vfio-pci", "vf-token": "{hosts.MDEV}", "host": "41:0.4"}}', "0000:41:00.4"),
        ("device.hostdev0.host=41:00.0", "0000:41:00.0"),
    ],
)
def test_a_device_on_qemus_command_line_is_held_too(argument, held):
    namespace = "xmlns:q='http://libvirt.org/schemas/domain/qemu/1.0'"
    line = f"<q:commandline><q:arg value='{argument}'/></q:commandline>"
    guest = documents.parse_guest([f"<domain {namespace}>{line}</domain>"], running=False)
    assert {*map(str, guest.pci_devices), *guest.mdevs} == {held}


def test_a_defined_mdev_whose_parent_has_gone_keeps_the_parents_address():
    document = (
        f"<device><name>mdev_{hosts.MDEV.replace('-', '_')}_0000_17_00_4</name>"
        "<parent>computer</parent><capability type='mdev'><type id='nvidia-746'/>"
        "<parent_addr>0000:17:00.4</parent_addr></capability></device>"
    )
    expected = MdevNodeDevice(hosts.MDEV, "nvidia-746", PciAddress.parse("0000:17:00.4"))
    assert documents.parse_node_device(document) == expected
