import pytest

from lab import agent
from lab.realcloud.cloud import running_real_cloud
from lab.realcloud.compute import ComputeHost
from lab.servers.kubernetes import Kubernetes


@pytest.fixture(scope="session")
def real_cloud(package, tmp_path_factory):
    """The tests share it, and each goes on where the one before has stopped."""
    folder = tmp_path_factory.mktemp("real-cloud")
    hosts = ComputeHost(1, package), ComputeHost(2, package, [folder / "node.erofs"])
    with Kubernetes(folder / "kubernetes") as kubernetes:
        kubernetes.install(agent.output("generate", "crd"))
        with running_real_cloud(folder, kubernetes, hosts) as running:
            yield running


@pytest.fixture
def hv1(real_cloud):
    """The first host. Whatever a test does there, nova-compute must log no error."""
    host = real_cloud.hosts[0]
    earlier = host.nova_errors()
    yield host
    assert host.nova_errors()[len(earlier) :] == []
