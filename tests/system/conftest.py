import pytest

from lab.servers.nova import Nova


@pytest.fixture(scope="session")
def nova(cloud, tmp_path_factory):
    with Nova(tmp_path_factory.mktemp("nova"), cloud.placement) as running:
        yield running
