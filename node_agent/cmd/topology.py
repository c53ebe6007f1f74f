"""The `topology` command, which shows the links between GPUs and picks well-connected ones."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from node_agent.agent import topology as operation
from node_agent.agent.feature import CommandLine
from node_agent.agent.topology import TopologyView
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, not_empty
from node_agent.conf.topology import TopologyOptions
from node_agent.model.errors import BadInput
from node_agent.model.gpu import Health
from node_agent.model.pci import PciAddress
from node_agent.policy.topology import links, tree


def add_commands(commands: CommandLine) -> None:
    command = commands.add("topology", "show the links between GPUs, and pick the best", topology)
    several: dict[str, Any] = {"metavar": "ADDRESS,...", "action": "append", "default": []}
    command.add_argument("--pick", metavar="N", type=int, help="choose this many free GPUs")
    command.add_argument("--busy", help="GPUs to treat as taken, besides guests' own", **several)
    command.add_argument("--include", help="GPUs that --pick must include", **several)
    command.add_argument(
        "--nvlink", metavar="FILE", type=not_empty, help="saved `nvidia-smi topo -m`"
    )
    command.add_argument("--svg", metavar="OUT", type=not_empty, help="also draw it in this file")


def topology(call: Invocation) -> int:
    arguments, settings = call.arguments, call.settings
    if arguments.nvlink:
        settings = replace(settings, topology=TopologyOptions(arguments.nvlink))
    busy, included = (_addresses(each) for each in (arguments.busy, arguments.include))
    agent = call.agent(settings=settings)
    view = operation.topology(agent, arguments.pick, busy, included, bool(arguments.nvlink))
    branches, states = tree.build(view.snapshot.host.gpus), _with_health(view)
    if arguments.svg:
        from node_agent.policy.topology import picture

        _save(
            arguments.svg,
            picture.draw(f"The GPUs of {settings.host}", branches, view.topology, states),
        )
    output.print_warnings(view.warnings)
    if call.wants_table:
        _print(view, branches, states)
    else:
        document = {
            "gpus": list(map(str, view.topology.gpus)),
            "links": view.topology.labels,
            "picked": list(map(str, view.picked)),
            "score": view.score,
            "states": list(view.states.values()),
            "cliques": links.cliques(view.topology),
            "warnings": view.warnings,
        }
        call.show(document)
    sys.stdout.flush()
    if view.refusal:
        raise view.refusal
    return 0


def _addresses(lists: Sequence[str]) -> list[str]:
    return [word for each in lists for word in each.split(",") if word.strip()]


def _with_health(view: TopologyView) -> dict[PciAddress, str]:
    verdicts = view.snapshot.health.gpus
    faulty = (Health.DEGRADED, Health.UNHEALTHY)
    return {
        address: f"{state}, {verdicts[address].health}"
        if verdicts[address].health in faulty
        else state
        for address, state in view.states.items()
    }


def _save(path: str, text: str) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        remedy = "Name a file in a folder that you can write to."
        raise BadInput("BadPath", f"Cannot write {path}: {error.strerror}", remedy) from None


def _print(
    view: TopologyView, branches: Sequence[tree.Branch], states: Mapping[PciAddress, str]
) -> None:
    if not branches:
        print("No GPUs found.")
        return
    names = {address: f"GPU{index}" for index, address in enumerate(view.topology.gpus)}

    def lines(branch: tree.Branch) -> Iterator[str]:
        if gpu := branch.gpu:
            model = f"{gpu.vendor} {gpu.model}"
            yield f"{names[gpu.address]}  {gpu.address}  {model}  [{states[gpu.address]}]"
        else:
            yield branch.label
        for child in branch.children:
            last = child is branch.children[-1]
            head, *rest = lines(child)
            yield ("`- " if last else "|- ") + head
            yield from (("   " if last else "|  ") + line for line in rest)

    print(*(line for branch in branches for line in lines(branch)), "", sep="\n")
    rows = zip(names.values(), view.topology.labels, links.cliques(view.topology), strict=True)
    output.print_table(("", *names.values(), "CLIQUE"), ((name, *row, n) for name, row, n in rows))
    if view.picked:
        print(f"\nPicked {', '.join(map(str, view.picked))}, with a link score of {view.score}.")
