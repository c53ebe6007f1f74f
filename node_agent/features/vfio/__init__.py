"""Moves a GPU's IOMMU group to VFIO and back, by command and when the service starts."""

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine, Feature
from node_agent.agent.parts import Reconciler
from node_agent.conf.settings import Settings
from node_agent.control.rights import Need, Right
from node_agent.features.vfio.settings import FENCE_SOURCE, VfioOptions
from node_agent.model.pci import PciAddress


class VfioFeature(Feature):
    """The feature that adds the `vfio` command, and binds the GPUs in `[vfio] bind`."""

    options = (VfioOptions,)
    commands = ("vfio",)
    recovers = (FENCE_SOURCE,)
    need = Need("[vfio] bind", (Right.WRITE_SYSFS,), "vfio.conf", "privileged")

    def is_enabled(self, settings: Settings) -> bool:
        return bool(settings.of(VfioOptions).bind)

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.vfio.boot import BootBinder

        return BootBinder(agent)

    def recover(self, agent: Agent, card: PciAddress) -> None:
        from node_agent.features.vfio import rebinding

        rebinding.finish(agent, card)

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.vfio import commands

        commands.add_commands(command_line)
