"""Gives GPUs to pods and KubeVirt through device plugins, with a scheduler extender."""

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine, Feature
from node_agent.agent.parts import Reconciler, Source
from node_agent.conf.settings import Settings
from node_agent.features.kubelet.settings import ExtenderOptions, KubeletOptions


class KubeletFeature(Feature):
    """The feature that adds pods as GPU holders, the plugins, their annotations and `extender`."""

    options = (KubeletOptions, ExtenderOptions)
    commands = ("extender",)

    def is_enabled(self, settings: Settings) -> bool:
        return bool(settings.of(KubeletOptions).plugins)

    def source(self, agent: Agent) -> Source:
        from node_agent.features.kubelet.source import PodSource

        return PodSource(agent)

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.kubelet.controller import KubeletController

        return KubeletController(agent)

    def check_setup(self, agent: Agent) -> None:
        from node_agent.features.kubelet.offer import check_setup

        check_setup(agent)

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.kubelet import commands

        commands.add_commands(command_line)
