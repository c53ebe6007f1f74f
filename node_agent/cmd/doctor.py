"""The `doctor` command, which prints the findings and fails if any is an error."""

from node_agent.agent import inventory
from node_agent.agent.feature import CommandLine
from node_agent.agent.routes import Arguments
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation
from node_agent.model.finding import Severity
from node_agent.policy.doctor import audit


def add_commands(commands: CommandLine) -> None:
    commands.add("doctor", "compare the hardware, libvirt, nova.conf and Placement", doctor)


def doctor(call: Invocation) -> int:
    result = inventory.findings.run(call.agent(), Arguments())
    severities = [each.severity for each in result.findings]
    if call.wants_table:
        for each in result.findings:
            print(f"{each.severity.upper()} {each.code} {each.device or ''}".rstrip())
            print(*map(output.indented, (each.message, f"Remedy: {each.remedy}")), "", sep="\n")
        print(audit.tally(severities))
    else:
        call.show(result)
    return int(Severity.ERROR in severities)
