"""What the plugins would offer on this host, for a command or for the start of the service."""

import contextlib
import logging
from dataclasses import replace

from oslo_config import cfg

from node_agent.agent import survey
from node_agent.features.fabric import direct
from node_agent.features.fabric.model import FabricView
from node_agent.features.fabric.settings import switched_off
from node_agent.features.kubelet import settings
from node_agent.features.kubelet.model import FABRIC, VFIO
from node_agent.features.kubelet.policy import resources, vfio
from node_agent.model.errors import AgentError, BadInput
from node_agent.model.finding import Code
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy.describe import Json

LOG = logging.getLogger(__name__)


def check_configuration(conf: cfg.ConfigOpts) -> None:
    if settings.directory(conf) is None:
        cause = "This machine's kubelet has nothing to do with a sysroot"
        raise BadInput("BadConfiguration", cause, "Name the one to use in [kubelet] directory.")
    snapshot, rules = _look(conf, board_needed=False), settings.rules(conf)
    # Only warnings: the card may come later, and one file may serve a whole fleet.
    for plugin, named in rules.gpus.items():
        if strangers := sorted(named - snapshot.health.gpus.keys()):
            LOG.warning(
                "[kubelet] %s_gpus names %s, which is no GPU here", plugin, listed(strangers)
            )
    kinds = {kind.key for gpu in snapshot.host.gpus for _, kind in vfio.kinds(gpu)}
    if unused := sorted(rules.names.keys() - kinds):
        LOG.warning("[kubelet] resource_names has %s, which no device here is now", listed(unused))


def for_kubevirt(conf: cfg.ConfigOpts) -> tuple[Json, list[str]]:
    """Also returns warnings. With no plugin switched on, it is for the vfio plugin."""
    if not conf.kubelet.plugins:
        conf.set_override("plugins", [VFIO], settings.GROUP)
    snapshot, rules = _look(conf, board_needed=True), settings.rules(conf)
    view = FabricView(snapshot.host.board, {}, None) if snapshot.host.board else None
    offered = resources.resources(snapshot, rules, view).values()
    warnings = list(snapshot.host.hardware.warnings)
    if FABRIC in rules.plugins and not rules.per_gpu:
        warnings.append(
            "For partitions of several GPUs, KubeVirt needs [kubelet] fabric_mode = gpu."
        )
    if not offered:
        warnings.append("No GPU is on VFIO or has a vGPU. See `node-agent vfio bind`.")
    return resources.permitted_host_devices(offered), warnings


def _look(conf: cfg.ConfigOpts, board_needed: bool) -> Snapshot:
    snapshot = survey.look_only(conf)[0]
    if FABRIC in conf.kubelet.plugins:
        if not conf.fabric.enabled:
            raise switched_off()
        # The service waits for Fabric Manager, and withholds then what turns out to be contested.
        with contextlib.suppress(*() if board_needed else (AgentError,)):
            host = replace(snapshot.host, board=direct.board(conf, snapshot))
            snapshot = survey.look_only(conf, host)[0]
    if contested := [each for each in snapshot.findings if each.code is Code.GPU_HAS_TWO_OWNERS]:
        others = ", ".join(str(each.device) for each in contested[1:])
        cause = contested[0].message + (f" The same goes for {others}." if others else "")
        raise BadInput("GpuHasTwoOwners", cause, contested[0].remedy)
    return snapshot
