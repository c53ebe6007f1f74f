"""What the plugins would offer on this host, for a command or for the start of the service."""

import contextlib
import logging
from dataclasses import replace

from node_agent.agent.agent import Agent, Parts
from node_agent.conf.settings import Settings
from node_agent.features.fabric import FabricFeature
from node_agent.features.fabric import api as fabric_api
from node_agent.features.fabric.model import Board, FabricView
from node_agent.features.kubelet.model import FABRIC, VFIO
from node_agent.features.kubelet.policy import resources, vfio
from node_agent.features.kubelet.settings import KubeletOptions, directory
from node_agent.features.kubelet.source import PodSource, rules
from node_agent.model.errors import AgentError, BadInput
from node_agent.model.finding import Code
from node_agent.model.plain_json import Json
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed

LOG = logging.getLogger(__name__)


def check_setup(agent: Agent) -> None:
    """Raise if the plugins cannot be served, and warn of options that match no device."""
    if directory(agent.settings) is None:
        cause = "A sysroot is set, so the agent will not use this machine's kubelet"
        raise BadInput("BadConfiguration", cause, "Name the one to use in [kubelet] directory.")
    from node_agent.features.kubelet import client  # noqa: F401  It raises without the extra.

    with contextlib.closing(_without_servers(agent.settings)) as reader:
        # Fabric Manager is asked only if no board is stored. The service waits for one that is
        # down, and then withholds any GPU with two owners.
        if _has_fabric_plugin(reader) and reader.snapshot().host.reading(Board) is None:
            controller = fabric_api.controller(reader)
            with contextlib.suppress(AgentError):
                controller.read_board()
        snapshot, configured = _checked_snapshot(reader), rules(agent.settings)
    # These are only warnings: the card may come later, and one file may serve a whole fleet.
    for plugin, named in configured.gpus.items():
        if unknown := sorted(named - snapshot.health.gpus.keys()):
            LOG.warning("[kubelet] %s_gpus names %s, which is no GPU here", plugin, listed(unknown))
    kinds = {kind.key for gpu in snapshot.host.gpus for _, kind in vfio.kinds(gpu)}
    if unused := sorted(configured.names.keys() - kinds):
        LOG.warning("[kubelet] resource_names has %s, which matches no device here", listed(unused))


def snapshot_without_servers(settings: Settings) -> Snapshot:
    """Scan the host without libvirt and dcgm-exporter. The snapshot lacks the guests."""
    with contextlib.closing(_without_servers(settings)) as reader:
        return reader.snapshot()


def with_a_plugin(settings: Settings) -> Settings:
    """Return the settings with the vfio plugin switched on, unless some plugin is already."""
    options = settings.of(KubeletOptions)
    return settings.with_group(replace(options, plugins=options.plugins or (VFIO,)))


def for_kubevirt(agent: Agent) -> tuple[Json, list[str]]:
    """Return KubeVirt's configuration, and warnings."""
    if _has_fabric_plugin(agent):
        fabric_api.controller(agent).read_board()
    snapshot, configured = _checked_snapshot(agent), rules(agent.settings)
    board = snapshot.host.reading(Board)
    view = FabricView(board, {}, None) if board else None
    offered = resources.resources(snapshot, configured, view).values()
    warnings = list(snapshot.host.hardware.warnings)
    if FABRIC in configured.plugins and not configured.per_gpu:
        warnings.append(
            "For partitions of several GPUs, KubeVirt needs [kubelet] fabric_mode = gpu."
        )
    if any(gpu.has_vgpu for gpu in snapshot.host.gpus):
        warnings.append(
            "KubeVirt before 1.8 lacks mediatedDevicesConfiguration.enabled. There, leave it out "
            "and add the feature gate DisableMDEVConfiguration, or virt-handler deletes mdevs."
        )
    if not offered:
        warnings.append("No GPU is on VFIO or has a vGPU. See `node-agent vfio bind`.")
    return resources.kubevirt_configuration(offered), warnings


def _without_servers(settings: Settings) -> Agent:
    settings = replace(
        settings,
        libvirt=replace(settings.libvirt, enabled=False),
        health=replace(settings.health, dcgm_url=None),
    )
    fabric = FabricFeature()
    if not fabric.is_enabled(settings):
        return Agent(settings, Parts([PodSource]), dry_run=True)
    return Agent(settings, Parts([fabric.source, PodSource], [fabric.reconciler]), dry_run=True)


def _has_fabric_plugin(agent: Agent) -> bool:
    return FABRIC in agent.settings.of(KubeletOptions).plugins


def _checked_snapshot(agent: Agent) -> Snapshot:
    """Return the snapshot, and raise if a GPU would have two owners."""
    snapshot = agent.scanner.reread()
    if contested := [each for each in snapshot.findings if each.code is Code.GPU_HAS_TWO_OWNERS]:
        others = ", ".join(str(each.device) for each in contested[1:])
        cause = contested[0].message + (f" The same goes for {others}." if others else "")
        raise BadInput("GpuHasTwoOwners", cause, contested[0].remedy)
    return snapshot
