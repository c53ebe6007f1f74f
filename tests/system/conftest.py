import pytest

from lab.rig import install
from lab.servers.nova import Nova
from node_agent.host.libvirt import documents


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    return install.build_package(tmp_path_factory.mktemp("package"))


@pytest.fixture(scope="session")
def started_nova(cloud, tmp_path_factory):
    with Nova(tmp_path_factory.mktemp("nova"), cloud.placement) as running, running.frozen():
        yield running


@pytest.fixture
def nova(started_nova):
    """Nova takes a third of a core while idle, so it runs only during the tests that use it."""
    with started_nova.thawed():
        yield started_nova


@pytest.fixture
def functions_of(nova):
    """The PCI functions behind a booted server's devices."""

    def look_up(server):
        assert server["status"] == "ACTIVE", server.get("fault")
        libvirt = nova.control("hypervisor")
        guest = documents.parse_guest([libvirt["guests"][server["id"]]], running=True)
        mdevs = map(documents.parse_node_device, libvirt["mdevs"])
        parents = {mdev.uuid: mdev.parent for mdev in mdevs}
        return {str(each) for each in (*guest.pci_devices, *map(parents.get, guest.mdevs))}

    return look_up
