"""The `doctor` command, which prints the findings and fails if any is an error."""

from typing import TYPE_CHECKING

from node_agent.agent import inventory
from node_agent.agent.feature import CommandLine
from node_agent.agent.routes import Arguments
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_host, add_saved_fleet
from node_agent.documents import convert, to_json
from node_agent.model.errors import BadInput, Refused
from node_agent.model.finding import Severity
from node_agent.model.plain_json import Json
from node_agent.model.text import counted, listed
from node_agent.policy.doctor import audit
from node_agent.status import FindingStatus

if TYPE_CHECKING:
    from node_agent.cmd.remote import FleetFindings


def add_commands(commands: CommandLine) -> None:
    command = commands.add(
        "doctor", "compare the hardware, libvirt, nova.conf and Placement", doctor
    )
    add_host(command)
    add_saved_fleet(command)
    command.add_argument("--all", action="store_true", help="group every host's findings by code")


def doctor(call: Invocation) -> int:
    if call.arguments.all or (call.arguments.fleet and not call.arguments.host):
        return _of_fleet(call)
    if not call.arguments.host:
        return _report(call, inventory.findings.run(call.agent(), Arguments()).findings, {})
    with call.remote_host() as host:
        if host.status.gpu.findings is None:
            cause = f"The Hypervisor {host.name} does not say what its agent has found"
            raise Refused("NothingPublished", cause, "Run `node-agent doctor` on that host.")
        findings = convert(to_json(host.status.gpu.findings), list[FindingStatus])
        return _report(call, findings, host.fields(), host.age.sentence(host.name))


def _report(call: Invocation, findings: list[FindingStatus], more_fields: Json, *notes: str) -> int:
    severities = [finding.severity for finding in findings]
    if call.wants_table:
        for finding in findings:
            title = f"{finding.severity.value.upper()} {finding.code} {finding.device or ''}"
            lines = (finding.message, f"Remedy: {finding.remedy}")
            print(output.coloured(title.rstrip()), *map(output.indented, lines), "", sep="\n")
        print(audit.tally(severities), *notes, sep="\n")
    else:
        call.show({"findings": findings} | more_fields)
    return int(Severity.ERROR in severities)


def _of_fleet(call: Invocation) -> int:
    from node_agent.cmd import remote

    if call.arguments.host:
        raise BadInput("BadArguments", "--all and --host do not go together", "Give one of them.")
    objects = call.objects()
    result = remote.all_findings(objects)
    output.print_warnings(objects.notes if objects.is_saved else ())
    if call.wants_table:
        _print_groups(result)
    else:
        call.show(result)
    return int(any(group.severity is Severity.ERROR for group in result.findings))


def _print_groups(result: "FleetFindings") -> None:
    rows = [
        (group.severity.value.upper(), group.code, len(group.hosts), listed(group.hosts, 3))
        for group in result.findings
    ]
    if rows:
        output.print_table(("SEVERITY", "CODE", "HOSTS", "SUCH AS"), rows)
        print("\n`node-agent doctor --host NAME` has the messages and the remedies.")
    lines = [
        f"{counted(len(rows), 'kind')} of finding on {counted(result.hosts, 'host')}. "
        f"The oldest answer from an agent that is not silent is {result.age_seconds} s old."
    ]
    if silent := result.silent_hosts:
        lines.append(
            f"The findings of {counted(len(silent), 'silent host')} are old: {listed(silent, 10)}."
        )
    if unknown := result.unknown_hosts:
        lines.append(f"Nothing is known of {counted(len(unknown), 'host')}: {listed(unknown, 10)}.")
    print(*map(output.wrapped, lines), sep="\n")
