"""Plans Nova's side for this host."""

from collections.abc import Sequence

from oslo_config import cfg

from node_agent.conf import discovery, nova
from node_agent.operations import survey
from node_agent.policy.generate.choice import choose
from node_agent.policy.generate.partitions import fix_partitions
from node_agent.policy.generate.plan import Plan
from node_agent.policy.generate.planner import Settings, make_plan
from node_agent.policy.providers import libvirt_name


def plan(
    conf: cfg.ConfigOpts,
    passthrough: Sequence[str],
    vgpu: Sequence[str],
    mixed_fleet: bool,
    live_migration: bool | None,
    sizes: str | None = None,
    named: Sequence[str] = (),
) -> Plan:
    """`sizes` and `named` are the fixed NVSwitch partitions."""
    intent, _ = survey.look_only(conf)
    board, partitions = intent.host.board, {}
    if sizes or named:
        from node_agent.operations.fabric import direct
        from node_agent.policy.fabric.layout import lay_out

        board = direct.board(conf, intent)
        partitions = {n: board.gpus(board.table[n]) for n in lay_out(board, sizes, named)}
    settings = Settings(
        root_name=conf.placement.root_provider or libvirt_name(intent.host, conf.host),
        model_traits=discovery.model_traits(conf),
        release=nova.release(conf),
        mixed_fleet=mixed_fleet,
        live_migration=live_migration,
    )
    fixed = [str(gpu) for gpus in partitions.values() for gpu in gpus]
    made = make_plan(intent, choose(intent.host.gpus, [*passthrough, *fixed], vgpu), settings)
    if board:
        fix_partitions(made, board, partitions)
    made.warnings[:0] = intent.host.warnings
    return made
