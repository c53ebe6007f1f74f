"""A service that starts again needs one read of Placement, and is never misled by its copy."""

import json
import shutil
import time

import pytest

from lab import paths
from lab.agent import Agent
from lab.servers.placement import Placement
from lab.waiting import until
from node_agent.state.tree_copy import FILE, TreeCopyFile

CARD, WHOLE = "0000:b1:00.0", "CUSTOM_PCI_10DE_20F1"


@pytest.fixture(scope="module")
def quiet_placement(tmp_path_factory):
    """No other test's agent asks it, so its requests can be counted."""
    with Placement(tmp_path_factory.mktemp("placement")) as running:
        yield running


@pytest.fixture
def stopped(quiet_placement, mixed, name, tmp_path):
    """An agent that has run until it was in sync."""
    agent = Agent(tmp_path / "agent", name, mixed.root, None, quiet_placement)
    agent.configure(placement={"owner": "agent"})
    agent.set_guests()
    with agent.running():
        until((agent.state_path / FILE).exists)
    return agent


@pytest.mark.slow
def test_a_restart_with_nothing_changed_takes_one_request(stopped, quiet_placement):
    before = len(quiet_placement.agent_requests())
    with stopped.running():
        until(lambda: "is in sync" in stopped.log())
        time.sleep(2.5)  # A check of the first pass would come a second later.
    requests = quiet_placement.agent_requests()[before:]
    assert [method for method, _ in requests] == ["GET"]


@pytest.mark.slow
@pytest.mark.parametrize("meanwhile", ["changed", "made anew", "copy is corrupt"])
def test_what_happened_meanwhile_is_mended(meanwhile, stopped, quiet_placement, name):
    placement, provider = quiet_placement, f"{name}_{CARD.upper()}"
    earlier, traits = placement.find(provider), placement.traits(provider)
    if meanwhile == "made anew":
        time.sleep(1)  # Placement's dates have whole seconds.
        placement.call("DELETE", placement.path(provider))
        same = {key: earlier[key] for key in ("uuid", "name", "parent_provider_uuid")}
        placement.call("POST", "/resource_providers", same)
        while placement.find(provider)["generation"] < earlier["generation"]:
            placement.put(provider, "inventories", {WHOLE: {"total": 7}})
        assert placement.find(provider) == earlier
    else:
        placement.put(provider, "inventories", {WHOLE: {"total": 7}})
    if meanwhile == "copy is corrupt":
        (stopped.state_path / FILE).write_text('{"version": 1, "providers": 3')
    with stopped.running():
        until(lambda: placement.totals(name)[CARD.upper()] == {WHOLE: 1})
        until(lambda: placement.traits(provider) == traits)
    assert "Traceback" not in stopped.log()


def test_a_copy_of_version_1_opens_whole(tmp_path):
    sample = paths.TEST_DATA / "placement-v1.json"
    stored = shutil.copy(sample, tmp_path / FILE)
    copy = TreeCopyFile(tmp_path).read()
    stored.unlink()
    TreeCopyFile(tmp_path).save(copy)
    assert json.loads(stored.read_text()) == json.loads(sample.read_text())
