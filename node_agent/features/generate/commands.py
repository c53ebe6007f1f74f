"""The `generate` command, which prints files for the cluster, Nova, libvirt and KubeVirt."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, not_empty
from node_agent.features.fabric import hook_script
from node_agent.features.generate import nova, output_file
from node_agent.features.generate.policy import alerts, crd, flavors, nova_conf, provider_config
from node_agent.model.errors import BadInput

_NOVA_FILES = ("nova-conf", "provider-config", "flavors")


def add_commands(commands: CommandLine) -> None:
    summary = "print a layout, or a file for the cluster, Nova, libvirt or KubeVirt"
    command = commands.add("generate", summary, generate)
    command.add_argument("what", choices=(*_OTHER_FILES, *_NOVA_FILES))
    command.add_argument(
        "--output",
        metavar="FILE",
        type=not_empty,
        help="write this file instead, atomically, and only on success",
    )
    repeated: dict[str, Any] = {"action": "append", "default": []}
    command.add_argument(
        "--passthrough",
        metavar="ADDRESS",
        help="pass this card through, or `all`; an Intel or AMD card's VFs if they are on",
        **repeated,
    )
    command.add_argument(
        "--vgpu",
        metavar="ADDRESS=TYPE",
        help="offer this card, or `all` that can, as vGPUs of a type, by its id or name",
        **repeated,
    )
    command.add_argument(
        "--partitions",
        metavar="SIZES",
        type=not_empty,
        help="lay the NVSwitch board out as fixed partitions, such as 4+2+1+1",
    )
    command.add_argument(
        "--partition",
        metavar="ID|ADDRESS,...",
        help="one fixed partition, by its id or its GPUs",
        **repeated,
    )
    command.add_argument(
        "--mixed-fleet",
        action="store_true",
        help="other hosts have other models or types: use numbered groups and a class per type",
    )
    command.add_argument(
        "--one-time-use",
        action="store_true",
        help="have Nova reserve each whole card after a tenant, until it has been cleaned",
    )
    command.add_argument(
        "--live-migration",
        action=argparse.BooleanOptionalAction,
        help="configure it even where versions are unknown, or leave it out",
    )


def generate(call: Invocation) -> int:
    if call.arguments.output:
        with output_file.saving(call.arguments.output, is_program=call.arguments.what == "hook"):
            _print(call)
    else:
        _print(call)
    return 0


def _print(call: Invocation) -> None:
    given = call.arguments
    if given.what in _NOVA_FILES:
        _for_nova(call)
    elif given.passthrough or given.vgpu or given.partitions or given.partition:
        cause = f"{given.what} takes no --passthrough, --vgpu or --partitions"
        raise BadInput("BadChoice", cause, f"They go with {', '.join(_NOVA_FILES)}.")
    else:
        _OTHER_FILES[given.what](call)


def _definitions(call: Invocation) -> None:
    definitions = [crd.hypervisor_crd(), crd.eviction_crd()]
    if call.arguments.format == "json":
        call.show({"apiVersion": "v1", "kind": "List", "items": definitions})
    else:
        output.print_yaml(definitions)


def _alerts(call: Invocation) -> None:
    health, interval = call.settings.health, call.settings.discovery.interval
    call.show(alerts.rules(health.rules, health.max_memory_use, interval), "yaml")


def _hook(call: Invocation) -> None:
    """Print the hook with absolute paths, since libvirt runs it with its own PATH and folder."""
    given, installed = call.arguments, os.path.basename(sys.argv[0]) == "node-agent"
    command = [os.path.abspath(sys.argv[0])] if installed else [sys.executable, "-m", "node_agent"]
    for flag, paths in (
        ("--config-file", given.config_file),
        ("--config-dir", given.config_dir),
        ("--sysroot", filter(None, [given.sysroot])),
    ):
        command += (f"{flag}={os.path.abspath(path)}" for path in paths)
    _print_text(call, hook_script.render(command, os.path.abspath(call.settings.api_socket)))


def _kubevirt(call: Invocation) -> None:
    from node_agent.features.kubelet import offer

    document, warnings = offer.for_kubevirt(call.agent(settings=offer.with_a_plugin(call.settings)))
    output.print_warnings(warnings)
    call.show(document, "yaml")


def _layout(call: Invocation) -> None:
    from node_agent.features.generate import layout

    call.show(layout.document(call.agent()), "yaml")


def _for_nova(call: Invocation) -> None:
    given = call.arguments
    plan = nova.plan(
        call.agent(),
        given.passthrough,
        given.vgpu,
        given.mixed_fleet,
        given.live_migration,
        given.partitions,
        given.partition,
        given.one_time_use,
    )
    output.print_warnings(plan.warnings)
    if given.what == "provider-config":
        call.show(provider_config.document(plan), "yaml")
    elif given.what == "flavors":
        _print_text(
            call, flavors.render(plan), warnings=plan.warnings, flavors=[*flavors.flavors(plan)]
        )
    else:
        _print_text(call, nova_conf.render(plan), warnings=plan.warnings)


def _print_text(call: Invocation, text: str, **fields: object) -> None:
    if call.wants_table:
        print(text, end="")
    else:
        call.show({"text": text, **fields})


_OTHER_FILES: dict[str, Callable[[Invocation], None]] = {
    "crd": _definitions,
    "crd-patch": lambda call: call.show(crd.deployed_patch()),
    "alerts": _alerts,
    "hook": _hook,
    "kubevirt": _kubevirt,
    "layout": _layout,
}
