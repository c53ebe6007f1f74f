"""Reports on the whole fleet: what could boot, what is stranded, who holds what, and what fails."""

from node_agent.agent.feature import CommandLine, Feature


class ReportFeature(Feature):
    """The feature that adds the `report` command."""

    commands = ("report",)

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.report import commands

        commands.add_commands(command_line)
