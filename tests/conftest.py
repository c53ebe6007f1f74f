import itertools

import hypothesis
import pytest

from lab import hosts, paths
from lab.cloud import running_cloud
from lab.servers.exporter import Exporter
from lab.servers.kubernetes import CRDS
from lab.servers.libvirtd import Libvirtd
from lab.servers.proxy import Proxy
from lab.waiting import until
from node_agent.model.hypervisor import DEPLOYED_GROUP

_numbers = itertools.count(1)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def shared():
    """Recordings of real servers and deployed schemas, which are not the project's to ship."""
    if not paths.SHARED.is_dir():
        pytest.skip(f"{paths.SHARED} is absent, and with it the recordings of real servers")
    return paths.SHARED


@pytest.fixture
def host(tmp_path):
    return hosts.empty_server(tmp_path / "host")


@pytest.fixture
def mixed(tmp_path):
    return hosts.mixed_server(tmp_path / "mixed")


@pytest.fixture(scope="session")
def cloud(tmp_path_factory):
    """Real servers, shared by the whole run. One that is missing is a failure."""
    with running_cloud(tmp_path_factory.mktemp("cloud")) as running:
        yield running


@pytest.fixture(scope="session")
def libvirtd():
    with Libvirtd() as running:
        yield running


@pytest.fixture
def kubernetes(cloud):
    return cloud.kubernetes


@pytest.fixture
def placement(cloud):
    return cloud.placement


@pytest.fixture
def name():
    return f"hv{next(_numbers)}"


@pytest.fixture
def agent(cloud, mixed, name, tmp_path):
    """For the mixed host, and owning its tree."""
    return cloud.enrol(tmp_path / "agent", name, mixed.root)


@pytest.fixture
def beside_nova(agent):
    agent.configure(placement={"owner": "nova"})
    return agent


@pytest.fixture
def proxy(agent, placement):
    with Proxy(placement) as running:
        agent.configure(placement={"endpoint": running.url})
        yield running


@pytest.fixture
def deployed(shared, kubernetes, name):
    """The unpatched kvm.cloud.sap CRD beside the project's own, with this host in it."""
    kubernetes.install((shared / "schemas/kvm.cloud.sap_hypervisors.yaml").read_text())
    kubernetes.create_hypervisor(name, DEPLOYED_GROUP)
    yield kubernetes.path(name, DEPLOYED_GROUP)
    kubernetes.call("DELETE", f"{CRDS}/hypervisors.{DEPLOYED_GROUP}")
    until(lambda: not kubernetes.answers(f"{CRDS}/hypervisors.{DEPLOYED_GROUP}"))
    until(lambda: not kubernetes.answers(f"/openapi/v3/apis/{DEPLOYED_GROUP}/v1"))


@pytest.fixture
def remove_for_good(agent, mixed):
    def remove(*addresses):
        for address in addresses:
            mixed.remove(address)
        return [agent.json("forget", address) for address in addresses][-1]

    return remove


@pytest.fixture
def exporter():
    with Exporter() as running:
        yield running
