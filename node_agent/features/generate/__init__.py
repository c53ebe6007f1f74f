"""Prints the files that the cluster, Nova, libvirt and KubeVirt need."""

from node_agent.agent.feature import CommandLine, Feature


class GenerateFeature(Feature):
    """The feature that adds the commands `generate` and `patch-crd`."""

    commands = ("generate", "patch-crd")

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.generate import commands

        commands.add_commands(command_line)
