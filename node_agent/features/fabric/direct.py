"""The fabric for a command, which works whether or not the service runs."""

import time
from dataclasses import replace

from oslo_config import cfg

from node_agent.agent import survey
from node_agent.features.fabric import upkeep
from node_agent.features.fabric.manager import Manager
from node_agent.features.fabric.model import Board, FabricView
from node_agent.features.fabric.partitions import Partitions
from node_agent.features.fabric.policy import facts as fabric_facts
from node_agent.features.fabric.policy.facts import Facts
from node_agent.model.errors import AgentError
from node_agent.model.outcome import Report
from node_agent.model.snapshot import Snapshot


def read_facts(conf: cfg.ConfigOpts) -> Facts:
    began = time.time()
    return replace(fabric_facts.of(survey.look_only(conf)[0]), read_at=began)


def orders(conf: cfg.ConfigOpts, dry_run: bool) -> Partitions:
    return Partitions(conf, Manager(conf, dry_run), lambda _: read_facts(conf))


def board(conf: cfg.ConfigOpts, snapshot: Snapshot) -> Board:
    """As it is remembered, if Fabric Manager cannot say."""
    with Manager(conf, dry_run=True).turn(fabric_facts.of(snapshot), lambda _: None) as session:
        try:
            session.connect(may_resume=False)
        except AgentError:
            if session.listing or not session.board.modules:
                raise
    return session.board


def make_pass(
    conf: cfg.ConfigOpts, report: Report, dry_run: bool
) -> tuple[FabricView, list[AgentError]]:
    """What the service does at each interval."""
    with Manager(conf, dry_run).turn(read_facts(conf), report) as session:
        try:
            session.connect()
            errors = upkeep.tend(session)
        except AgentError as error:
            errors = [error]
    return session.view, errors
