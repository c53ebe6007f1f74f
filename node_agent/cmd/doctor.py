"""The `doctor` command, which prints the findings and fails if any is an error."""

from node_agent.agent import inventory
from node_agent.agent.feature import CommandLine
from node_agent.agent.routes import Arguments
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_host
from node_agent.documents import to_json
from node_agent.model.errors import BadInput, Refused
from node_agent.model.finding import Severity
from node_agent.model.plain_json import Json
from node_agent.model.text import counted, listed
from node_agent.policy.doctor import audit


def add_commands(commands: CommandLine) -> None:
    command = commands.add(
        "doctor", "compare the hardware, libvirt, nova.conf and Placement", doctor
    )
    add_host(command)
    command.add_argument("--all", action="store_true", help="group every host's findings by code")


def doctor(call: Invocation) -> int:
    if call.arguments.all:
        return _of_fleet(call)
    if not call.arguments.host:
        return _report(call, to_json(inventory.findings.run(call.agent(), Arguments())))
    from node_agent.cmd import desk

    with desk.visiting(call.desk_settings, call.arguments.host) as host:
        if "findings" not in host.status["gpu"]:
            cause = f"The Hypervisor {host.name} does not say what its agent has found"
            raise Refused("NothingPublished", cause, "Run `node-agent doctor` on that host.")
        findings = [{"device": None} | each for each in host.status["gpu"]["findings"]]
        return _report(call, {"findings": findings} | host.fields(), host.age.sentence(host.name))


def _report(call: Invocation, result: Json, *notes: str) -> int:
    severities = [Severity(each["severity"]) for each in result["findings"]]
    if call.wants_table:
        for each in result["findings"]:
            title = f"{each['severity'].upper()} {each['code']} {each['device'] or ''}"
            lines = (each["message"], f"Remedy: {each['remedy']}")
            print(output.coloured(title.rstrip()), *map(output.indented, lines), "", sep="\n")
        print(audit.tally(severities), *notes, sep="\n")
    else:
        call.show(result)
    return int(Severity.ERROR in severities)


def _of_fleet(call: Invocation) -> int:
    from node_agent.cmd import desk

    if call.arguments.host:
        raise BadInput("BadArguments", "--all and --host do not go together", "Give one of them.")
    result = desk.all_findings(call.desk_settings)
    if call.wants_table:
        _print_groups(result)
    else:
        call.show(result)
    return int(any(each["severity"] == Severity.ERROR.value for each in result["findings"]))


def _print_groups(result: Json) -> None:
    rows = [
        (each["severity"].upper(), each["code"], len(each["hosts"]), listed(each["hosts"], 3))
        for each in result["findings"]
    ]
    if rows:
        output.print_table(("SEVERITY", "CODE", "HOSTS", "SUCH AS"), rows)
        print("\n`node-agent doctor --host NAME` has the messages and the remedies.")
    lines = [
        f"{counted(len(rows), 'kind')} of finding on {counted(result['hosts'], 'host')}. "
        f"The oldest answer from an agent that is not silent is {result['ageSeconds']} s old."
    ]
    if silent := result["silentHosts"]:
        lines.append(
            f"The findings of {counted(len(silent), 'silent host')} are old: {listed(silent, 10)}."
        )
    if unknown := result["unknownHosts"]:
        lines.append(f"Nothing is known of {counted(len(unknown), 'host')}: {listed(unknown, 10)}.")
    print(*map(output.wrapped, lines), sep="\n")
