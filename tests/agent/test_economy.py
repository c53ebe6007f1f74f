"""The service does no more than it must, and misses nothing for it."""

import pytest

from lab.agent import Agent, in_process, settings_of
from lab.servers.placement import Placement
from lab.servers.proxy import Proxy
from lab.waiting import until
from node_agent.clients.pace import Pace
from node_agent.clients.placement import PlacementClient
from node_agent.clients.placement_session import PlacementSession

A2, ONE, TWO = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"
UNHEALTHY = "CUSTOM_GPU_UNHEALTHY"


@pytest.mark.slow
def test_an_idle_resync_is_one_read_and_still_finds_drift(mixed, name, tmp_path):
    with Placement(tmp_path / "own") as placement:
        lab = Agent(tmp_path / "agent", name, mixed.root, None, placement)
        lab.configure(placement={"owner": "agent"})
        lab.set_guests()
        agent = in_process(lab.config, dry_run=False, publishes=True)

        def resync():
            before = len(placement.agent_requests())
            changes = agent.reconcile().changes.changes
            placement.get("/")  # The server logs each request before it takes the next.
            return len(placement.agent_requests()) - before, [each.action for each in changes]

        assert [resync() for _ in range(5)][3:] == [(1, [])] * 2
        placement.call("DELETE", f"/traits/{UNHEALTHY}")
        assert resync()[1] == ["create trait"]
        provider = f"{name}_{ONE.upper()}"
        placement.put(provider, "traits", [UNHEALTHY])
        assert "set traits of" in resync()[1]
        placement.call("DELETE", placement.path(provider))
        assert "create provider" in resync()[1]
        agent.close()


@pytest.mark.parametrize("role", ["service", "admin"])
@pytest.mark.parametrize("server", ["placement", "old_placement"])
@pytest.mark.slow
def test_a_cards_vfs_are_fenced_together(request, server, role, mixed, name, tmp_path):
    placement = request.getfixturevalue(server)
    lab = Agent(tmp_path / "agent", name, mixed.root, None, placement)
    with Proxy(placement) as proxy:
        proxy.headers["X-Roles"] = role
        lab.configure(placement={"owner": "agent", "endpoint": proxy.url})
        lab.json("sync")
        before = len(placement.agent_requests())
        lab.json("fence", A2, "--reason", "fan")
        requests = placement.agent_requests()[before:]
        assert placement.candidates(name, "VGPU:1") == []
        singly = [path for method, path in requests if method == "PUT" and "inventories" in path]
        assert len(singly) == (4 if (server, role) == ("placement", "admin") else 0)
        lab.json("unfence", A2)
        assert len(placement.candidates(name, "VGPU:1")) == 4
        # The agent counts on the generations that the reshaper leaves.
        client = PlacementClient(
            PlacementSession(settings_of(lab.config).placement_login(), Pace(lambda: 60))
        )
        children = [
            client.fill(p) for p in client.tree(placement.find(name)["uuid"]) if p.parent_uuid
        ]
        if role == "service":
            assert client.set_all_inventories(children) == list(map(client.fill, children))


def test_a_change_that_no_event_names_is_caught_by_the_resync(agent, cloud, mixed):
    def drivers():
        return [cloud.gpu(agent.name, each).get("driver") for each in (ONE, TWO)]

    with agent.running():
        cloud.wait_until_synced(agent.name)
        for card in (ONE, TWO):
            mixed.bind(card, "nvidia")
        agent.uevent(device=ONE)
        until(lambda: drivers()[0] == "nvidia")
        agent.hang_up()
        until(lambda: drivers() == ["nvidia"] * 2)
