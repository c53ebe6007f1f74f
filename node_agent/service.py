"""The program: the core, with the one list of its features."""

import gc
import sys
from collections.abc import Sequence

from node_agent.agent.feature import Feature
from node_agent.cmd import main as command_line
from node_agent.conf import loader
from node_agent.features.cleaning import CleaningFeature
from node_agent.features.fabric import FabricFeature
from node_agent.features.fleet import FleetFeature
from node_agent.features.generate import GenerateFeature
from node_agent.features.history import HistoryFeature
from node_agent.features.koordinator import KoordinatorFeature
from node_agent.features.kubelet import KubeletFeature
from node_agent.features.layout import LayoutFeature, LayoutLeftoversFeature
from node_agent.features.lifecycle import LifecycleFeature
from node_agent.features.remote_unfence import RemoteUnfenceFeature
from node_agent.features.report import ReportFeature
from node_agent.features.show import ShowFeature
from node_agent.features.vfio import VfioFeature

FEATURES: tuple[Feature, ...] = (
    HistoryFeature(),
    LifecycleFeature(),
    FleetFeature(),
    VfioFeature(),
    LayoutFeature(),
    LayoutLeftoversFeature(),
    KoordinatorFeature(),
    FabricFeature(),
    CleaningFeature(),
    KubeletFeature(),
    RemoteUnfenceFeature(),
    ShowFeature(),
    GenerateFeature(),
    ReportFeature(),
)
"""Reconcilers start in this order, so a feature comes after those that it uses."""


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.main(FEATURES, sys.argv[1:] if argv is None else argv)


def script() -> int:
    """Run `node-agent`."""
    # A command is mostly imports. Collecting among them, and again at exit, adds a quarter.
    gc.disable()
    status = main()
    gc.freeze()
    return status


def list_opts() -> Sequence[object]:
    """Return every option, for oslo-config-generator."""
    return loader.sample_options(group for each in FEATURES for group in each.options)
