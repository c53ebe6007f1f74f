"""Real servers, shared by the whole run. One that is missing is a failure."""

import itertools

import pytest

from lab.cloud import running_cloud
from lab.servers.kubernetes import CRDS
from lab.servers.libvirtd import Libvirtd
from lab.servers.proxy import Proxy
from lab.waiting import until
from node_agent.model.hypervisor import DEPLOYED_GROUP

_numbers = itertools.count(1)


@pytest.fixture(scope="session")
def cloud(tmp_path_factory):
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
