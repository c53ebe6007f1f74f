"""Plans Nova's side for this host."""

from collections.abc import Sequence

from oslo_config import cfg

from node_agent.agent import survey
from node_agent.conf import discovery, nova
from node_agent.features.generate.policy.choice import choose
from node_agent.features.generate.policy.partitions import fix_partitions
from node_agent.features.generate.policy.plan import Plan
from node_agent.features.generate.policy.planner import Settings, make_plan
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
    snapshot, _ = survey.look_only(conf)
    board, partitions = snapshot.host.board, {}
    if sizes or named:
        from node_agent.features.fabric import direct
        from node_agent.features.fabric.policy.layout import lay_out

        board = direct.board(conf, snapshot)
        partitions = {n: board.gpus(board.table[n]) for n in lay_out(board, sizes, named)}
    settings = Settings(
        root_name=conf.placement.root_provider or libvirt_name(snapshot.host, conf.host),
        model_traits=discovery.model_traits(conf),
        release=nova.release(conf),
        mixed_fleet=mixed_fleet,
        live_migration=live_migration,
    )
    fixed = [str(gpu) for gpus in partitions.values() for gpu in gpus]
    made = make_plan(snapshot, choose(snapshot.host.gpus, [*passthrough, *fixed], vgpu), settings)
    if board:
        fix_partitions(made, board, partitions)
    made.warnings[:0] = snapshot.host.warnings
    return made
