import contextlib

import pytest

from lab.agent import settings_of
from lab.inifile import write_ini
from lab.servers.scripted import write_kubeconfig
from node_agent.clients.kubernetes import KubernetesApi
from node_agent.clients.pace import Pace
from node_agent.clients.placement import PlacementClient
from node_agent.clients.placement_session import PlacementSession


@pytest.fixture
def placement_at(tmp_path):
    def connect(url, **options):
        options = {"auth_type": "admin_token", "token": "admin", "endpoint": url} | options
        config = write_ini(tmp_path / "placement.conf", {"placement": options})
        login = settings_of(config, publishes=True).placement_login()
        return PlacementClient(PlacementSession(login, Pace(lambda: 60)))

    return connect


@pytest.fixture
def keystone_at(placement_at):
    def connect(url, **options):
        login = {"auth_type": "password", "auth_url": f"{url}/v3", "token": None}
        return placement_at(None, **login, user_id="u", password="p", project_id="p", **options)

    return connect


@pytest.fixture
def api_of(tmp_path):
    with contextlib.ExitStack() as stack:

        def connect(kubeconfig, timeout=None):
            options = {"kubernetes": {"kubeconfig": kubeconfig, "timeout": timeout}}
            settings = settings_of(write_ini(tmp_path / "kubernetes.conf", options))
            return stack.enter_context(contextlib.closing(KubernetesApi(settings.kubernetes)))

        yield connect


@pytest.fixture
def kubernetes_at(api_of, tmp_path):
    def connect(url, timeout=None, user=None, **cluster):
        path = write_kubeconfig(tmp_path / "kubeconfig", url, user or {"token": "t"}, **cluster)
        return api_of(path, timeout)

    return connect


@pytest.fixture
def ask(placement_at, keystone_at, kubernetes_at):
    """Make one request of the named kind of server."""

    def request(server, url, **options):
        if server == "kubernetes":
            return kubernetes_at(url, **options).request("GET", "/api").body
        return (placement_at if server == "placement" else keystone_at)(url, **options).by_name("x")

    return request
