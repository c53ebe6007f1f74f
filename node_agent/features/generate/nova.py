"""Plans Nova's configuration for this host."""

from collections.abc import Sequence

from node_agent.agent.agent import Agent
from node_agent.features.fabric.model import Board
from node_agent.features.generate.policy.choice import choose
from node_agent.features.generate.policy.one_time_use import tag_whole_cards
from node_agent.features.generate.policy.partitions import fix_partitions
from node_agent.features.generate.policy.plan import Plan
from node_agent.features.generate.policy.planner import PlanOptions, make_plan
from node_agent.features.layout.settings import LayoutOptions
from node_agent.model.errors import Refused
from node_agent.policy.providers import libvirt_name


def plan(
    agent: Agent,
    passthrough: Sequence[str],
    vgpu: Sequence[str],
    mixed_fleet: bool,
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
    settings = PlanOptions(
        root_name=configured.placement.root_provider
        or libvirt_name(snapshot.host, configured.host),
        model_traits=dict(configured.discovery.model_traits),
        release=configured.nova.release,
        mixed_fleet=mixed_fleet,
        live_migration=live_migration,
    )
    fixed = [str(gpu) for gpus in partitions.values() for gpu in gpus]
    warnings: list[str] = []
    if configured.of(LayoutOptions).file and not (passthrough or vgpu or fixed):
        from node_agent.features.generate import layout

        choice, warnings = layout.choice(agent, snapshot)
    else:
        choice = choose(snapshot.host.gpus, [*passthrough, *fixed], vgpu)
    made = make_plan(snapshot, choice, settings)
    if not (made.pci_cards or made.mdev_cards):
        raise Refused("NothingToOffer", " ".join(made.warnings).rstrip("."), "Choose other cards.")
    if board:
        fix_partitions(made, board, partitions)
    if one_time_use:
        tag_whole_cards(made, settings, snapshot.usage.cleaner is not None)
    made.warnings[:0] = (*snapshot.host.warnings, *warnings)
    return made
