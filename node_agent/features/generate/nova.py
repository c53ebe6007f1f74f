"""Plans Nova's configuration for this host."""

import os
from collections.abc import Sequence

from node_agent.agent.agent import Agent
from node_agent.features.fabric.model import Board
from node_agent.features.generate import layout
from node_agent.features.generate.policy.partitions import fix_partitions
from node_agent.features.layout.nova import conf_file
from node_agent.features.layout.settings import LayoutOptions
from node_agent.host.nova import planned
from node_agent.model.errors import Refused
from node_agent.policy.nova import conf_text, restarting
from node_agent.policy.nova.choice import choose
from node_agent.policy.nova.one_time_use import tag_whole_cards
from node_agent.policy.nova.plan import Plan
from node_agent.policy.nova.planner import make_plan


def plan(
    agent: Agent,
    passthrough: Sequence[str],
    vgpu: Sequence[str],
    live_migration: bool | None,
    sizes: str | None = None,
    named: Sequence[str] = (),
    one_time_use: bool = False,
) -> Plan:
    """Make the plan. `sizes` and `named` choose fixed NVSwitch partitions, as for `lay_out`."""
    snapshot, configured = agent.scanner.reread(allocations=True), agent.settings
    board, partitions = snapshot.host.reading(Board), {}
    if sizes or named:
        from node_agent.features.fabric import api
        from node_agent.features.fabric.policy.layout import lay_out

        board = api.controller(agent).read_board()
        partitions = {n: board.gpus(board.table[n]) for n in lay_out(board, sizes, named)}
    settings = conf_file.plan_options(agent, snapshot, live_migration)
    fixed = [str(gpu) for gpus in partitions.values() for gpu in gpus]
    warnings: list[str] = []
    if configured.of(LayoutOptions).file and not (passthrough or vgpu or fixed):
        choice, warnings = layout.choice(agent, snapshot)
    else:
        choice = choose(snapshot.host.gpus, [*passthrough, *fixed], vgpu)
        choice = layout.with_labels(agent, snapshot, choice)
    made = make_plan(snapshot, choice, settings)
    if choice and not (made.pci_cards or made.mdev_cards):
        raise Refused("NothingToOffer", " ".join(made.warnings).rstrip("."), "Choose other cards.")
    if board:
        fix_partitions(made, board, partitions)
    if one_time_use:
        tag_whole_cards(made, settings, snapshot.usage.cleaner is not None)
    made.warnings[:0] = (*snapshot.host.warnings, *warnings)
    return made


def text(agent: Agent, made: Plan, output: str | None) -> str:
    """Return the plan as Nova's file. One that is to be saved where Nova reads it must be sound."""
    snapshot = agent.snapshot()
    path = output or agent.settings.nova.managed_file
    if path and planned.is_read(agent.sources.nova_places(), os.path.abspath(path)):
        return conf_file.checked_text(agent, snapshot, made, os.path.abspath(path))
    # It is unknown which file this one replaces, so it is judged by itself.
    alone = planned.with_text([], "the new file", conf_text.render(made))
    made.warnings += restarting.problems(snapshot, alone)
    return conf_text.render(made)
