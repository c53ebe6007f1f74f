"""The `capture` command, which saves this host with the evidence for its health."""

from pathlib import Path

from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation
from node_agent.model.text import counted


def add_commands(commands: CommandLine) -> None:
    saving = commands.add("capture", "save this host for --sysroot", capture)
    saving.add_argument("target", metavar="OUT.tar.gz")


def capture(call: Invocation) -> int:
    from node_agent.host import capture as recorder
    from node_agent.host import evidence

    agent, target = call.agent(), call.arguments.target
    host, root = agent.snapshot().host, agent.sources.root
    found = evidence.collect(
        root,
        agent.snapshot(),
        agent.scanner.state,
        agent.scanner.builder.clock(),
        agent.sources.nova_files(),
    )
    saved = recorder.capture(root, Path(target), host.gpus, found)
    output.print_warnings(saved.warnings)
    if call.wants_table:
        print(
            f"Saved {counted(saved.functions, 'PCI function')}, {counted(len(host.gpus), 'GPU')} "
            f"among them, to {target} ({saved.size / 1024:.0f} KiB)."
        )
    else:
        document = {"path": target, "functions": saved.functions, "gpus": len(host.gpus)}
        call.show(document | {"warnings": list(saved.warnings)})
    return 0
