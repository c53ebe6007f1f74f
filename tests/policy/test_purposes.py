"""The manual's table of situations and purposes, against the rules themselves."""

import contextlib
import re
from dataclasses import replace

import pytest

from lab import hosts, paths
from lab.agent import Agent, in_process
from node_agent.features.cleaning.model import CLEANING, REPAIR
from node_agent.features.layout.model import RESHAPING
from node_agent.features.lifecycle.model import RETIRING, TESTING
from node_agent.features.vfio.rebinding import REBINDING
from node_agent.model.errors import Refused
from node_agent.model.lifecycle import Decommission, Lifecycle
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider, ProviderTree, TreeReading
from node_agent.model.surroundings import Links, Partition, Surroundings
from node_agent.model.task import Impact, Reach, TaskStage
from node_agent.model.usage import CYBORG, Holder, HolderKind, Holding, Obstacle, Topic, Unknown
from node_agent.policy import tasks, usage

GPU, PEER = map(PciAddress.parse, ("0000:17:00.0", "0000:3b:00.0"))
COLUMNS = {
    "layout": RESHAPING,
    "a guest's vGPU back": replace(RESHAPING, impact=Impact.RESTORE, reach=Reach.FREE_PARTS),
    "`vfio`": REBINDING,
    "cleaning": CLEANING,
    "repair": REPAIR,
    "onboarding test": TESTING,
    "decommission": RETIRING,
}


class Situation:
    def __init__(self, snapshot):
        self.snapshot = snapshot
        self.around = Surroundings(builds_tree=True)

    def of_usage(self, **fields):
        self.snapshot = replace(self.snapshot, usage=replace(self.snapshot.usage, **fields))

    def of_card(self, **fields):
        cards = self.snapshot.usage.cards
        self.of_usage(cards={**cards, GPU: replace(cards[GPU], **fields)})

    def of_host(self, **fields):
        self.snapshot = replace(self.snapshot, **fields)

    def near(self, **fields):
        self.around = replace(self.around, **fields)

    def held(self, kind, card=GPU, running=True, **fields):
        holder = Holder(kind, "id", "name", running=running)
        self.of_usage(holdings=(Holding(holder, card, **fields),))

    def unknown(self, topic):
        self.of_usage(unknown={topic: Unknown(topic, Obstacle(topic.value, "It is down"))})

    def without_fence(self, **around):
        self.of_card(owners=(CYBORG,))
        self.of_host(placement=TreeReading(ProviderTree("hv", Provider("root", "hv"), ())))
        self.near(builds_tree=False, **around)


ROWS = {
    "nothing is in the way": lambda s: None,
    "a running guest has a vGPU on it": lambda s: s.held(HolderKind.GUEST, mdev="m", function=GPU),
    "a shut-off guest has one": lambda s: s.held(
        HolderKind.GUEST, running=False, mdev="m", function=GPU
    ),
    "a guest has an mdev whose card is unknown": lambda s: s.held(HolderKind.GUEST, None, mdev="m"),
    "a pod has it": lambda s: s.held(HolderKind.POD),
    "it has an allocation": lambda s: s.held(HolderKind.ALLOCATION),
    "a process has it open": lambda s: s.held(HolderKind.PROCESS),
    "libvirt or the kubelet cannot be read": lambda s: s.unknown(Topic.GUESTS),
    "Placement cannot be read": lambda s: s.unknown(Topic.ALLOCATIONS),
    "it cannot be read whole": lambda s: s.of_card(readable=False),
    "it is Unhealthy": lambda s: s.of_card(unhealthy=True),
    "it is in an active NVSwitch partition": lambda s: s.near(
        links=Links({GPU: Partition(1, "Active")})
    ),
    "its partitions are unknown": lambda s: s.near(
        links=Links(unknown={GPU: Refused("Down", "Fabric Manager is down", "")})
    ),
    "a card that is linked to it is held": lambda s: s.held(HolderKind.GUEST, PEER),
    "another task is running on it": lambda s: s.near(busy=frozenset([GPU])),
    "a reset has left it half restored": lambda s: s.of_card(
        tasks={"reset": tasks.new_record(REPAIR, TaskStage.FAILED, None, 0)}
    ),
    "the host is decommissioned": lambda s: s.of_host(
        lifecycle=Lifecycle(decommission=Decommission.DONE)
    ),
    "the agent has withdrawn": lambda s: s.of_host(is_withdrawn=True),
    "no fence can hold, and Nova could schedule": lambda s: s.without_fence(),
    "the same, with nova-compute stopped": lambda s: s.without_fence(nova_is_stopped=True),
    "the same, with `--force`": lambda s: s.without_fence(is_forced=True),
}


def manuals_table():
    page = (paths.PROJECT / "docs/internals/architecture.md").read_text()
    (table,) = re.findall(r"^\| May it go ahead when.*?\n\n", page, re.M | re.S)
    header, _, *rows = (
        [c.strip() for c in row.split("|")[1:-1]] for row in table.strip().split("\n")
    )
    assert header[1:] == list(COLUMNS)
    return {row[0]: row[1:] for row in rows}


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    """Two V100 SXM2 modules with vGPU types, which NVLink joins."""
    folder = tmp_path_factory.mktemp("purposes")
    host = hosts.empty_server(folder / "host")
    for address in map(str, (GPU, PEER)):
        host.add(address, "10de:1db5", driver="nvidia")
        host.add_mdev_types(address, hosts.T4_PROFILES)
    agent = Agent(folder / "agent", "hv", host.root, None, None)
    agent.set_guests()
    with contextlib.closing(in_process(agent.config)) as core:
        return core.snapshot()


def answers(snapshot, row):
    situation = Situation(snapshot)
    ROWS[row](situation)
    found = (
        usage.why_not_change(situation.snapshot, GPU, purpose, situation.around)
        or (purpose is RETIRING and usage.why_not_retire(situation.snapshot, situation.around))
        for purpose in COLUMNS.values()
    )
    return ["no" if obstacles else "yes" for obstacles in found]


def test_the_manual_has_every_situation():
    assert list(manuals_table()) == list(ROWS)


@pytest.mark.parametrize("row", ROWS)
def test_each_purpose_gets_the_manuals_answer(snapshot, row):
    assert answers(snapshot, row) == manuals_table()[row]
