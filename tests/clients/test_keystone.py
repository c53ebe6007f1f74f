import time

import pytest

from lab import hosts
from lab.agent import Agent
from lab.servers.keystone import Keystone
from lab.servers.placement import Placement
from lab.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("keystone")]

TOKEN_SECONDS = 4


@pytest.fixture(scope="module")
def keystone(tmp_path_factory):
    with Keystone(tmp_path_factory.mktemp("keystone"), TOKEN_SECONDS) as running:
        yield running


@pytest.fixture(scope="module")
def guarded(keystone, tmp_path_factory):
    with Placement(tmp_path_factory.mktemp("guarded"), keystone) as running:
        keystone.add_to_catalog("placement", public=running.url)
        yield running


@pytest.fixture
def agent(guarded, host, name, tmp_path):
    hosts.add_a100(host, "0000:b1:00.0")
    made = Agent(tmp_path / "agent", name, host.root, None, guarded)
    made.configure(DEFAULT={"debug": True}, placement={"owner": "agent"})
    return made


def test_password_auth_finds_placement_and_outlasts_its_token(keystone, guarded, agent, host, name):
    with agent.running():
        until(lambda: "is in sync" in agent.log(), timeout=60)
        guarded.http.headers["X-Auth-Token"] = keystone.token()
        time.sleep(TOKEN_SECONDS)
        until(lambda: not guarded.answers("/resource_providers"))
        hosts.add_a100(host, "0000:e3:00.0")
        agent.hang_up()
        until(lambda: f"set inventory of {name}_0000:E3:00.0" in agent.log())
    guarded.http.headers["X-Auth-Token"] = keystone.token()
    assert guarded.inventories(f"{name}_0000:E3:00.0")["CUSTOM_PCI_10DE_20F1"]["total"] == 1
    assert "WARNING" not in agent.log()
    assert keystone.password not in agent.log()


def test_a_token_that_is_refused_early_is_replaced(keystone, guarded, agent, host, name):
    keystone.restart_with(token_seconds=3600)
    agent.configure(discovery={"interval": 3600})  # No resync must meet Keystone's restart.
    with agent.running():
        until(lambda: "is in sync" in agent.log(), timeout=60)
        time.sleep(5)  # Nor must the check for drift.
        logins = len(keystone.agent_writes())
        keystone.invalidate_tokens()
        hosts.add_a100(host, "0000:e3:00.0")
        agent.hang_up()
        until(lambda: f"set inventory of {name}_0000:E3:00.0" in agent.log())
    assert len(keystone.agent_writes()) == logins + 1
    assert "WARNING" not in agent.log()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"password": "hunter2"}, "Keystone refused"), ({"region_name": "Elsewhere"}, "region_name")],
)
def test_wrong_credentials_are_bad_configuration(agent, settings, expected):
    agent.configure(placement=settings)
    done = agent.command("sync")
    assert done.returncode == 2
    assert expected in done.stderr
    assert "hunter2" not in done.stderr


def test_a_keystone_that_is_down_is_named(keystone, agent):
    with keystone.stopped():
        done = agent.command("sync")
    assert done.returncode == 3
    assert keystone.url in done.stderr
