"""The `generate` command, which prints files for the cluster, Nova, libvirt and KubeVirt."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_kubeconfig, add_saved_fleet, not_empty
from node_agent.features.fabric import hook_script
from node_agent.features.generate import output_file
from node_agent.features.generate.policy import (
    alerts,
    crd,
    dashboard,
    flavors,
    fleet_plan,
    gates,
    provider_config,
    selectors,
)
from node_agent.host.sysroot import PCI_DEVICES, origin_of
from node_agent.model.errors import BadInput
from node_agent.model.plain_json import Json
from node_agent.policy.nova import conf_text
from node_agent.policy.nova.plan import Plan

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
        help="has no effect, since each vGPU type always has a class of its own",
    )
    command.add_argument(
        "--all", action="store_true", help="print the flavors of the whole fleet, from a desk"
    )
    add_saved_fleet(command)
    add_kubeconfig(command)
    command.add_argument(
        "--cobaltcore",
        action="store_true",
        help="give flavors the keys that kvm-node-agent and Cortex need",
    )
    command.add_argument(
        "--sizes",
        metavar="N,...",
        type=_sizes,
        help="the numbers of whole GPUs that flavors are to have, beside one; by default 2",
    )
    command.add_argument(
        "--disk", metavar="GB", type=_positive, default=40, help="flavors' root disk; by default 40"
    )
    for flag, unit in (("--vcpus", "N"), ("--ram", "MIB")):
        text = "what a flavor gets for each of its devices; by default that depends on the device"
        command.add_argument(flag, metavar=unit, type=_positive, help=text)
    command.add_argument(
        "--selector",
        metavar="LABELS",
        help=f"the hosts that the gates hold, as for kubectl; by default {gates.DEFAULT_SELECTOR}",
    )
    command.add_argument(
        "--runbook-url",
        metavar="URL",
        type=not_empty,
        help=f"where the alerts find the troubleshooting page; by default {alerts.RUNBOOK}",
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
    commands.add("patch-crd", "add the GPU fields to the operator's CRD", _patch_crd, dry_run=True)


def _positive(text: str) -> int:
    if not (text.strip().isascii() and text.strip().isdecimal() and 0 < int(text[:12]) < 1 << 20):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return int(text)


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(sorted({_positive(each) for each in text.split(",")}))


def _patch_crd(call: Invocation) -> int:
    from node_agent.features.generate.patch_crd import patch_crd

    return patch_crd(call)


def generate(call: Invocation) -> int:
    if call.arguments.output:
        with output_file.saving(call.arguments.output, is_program=call.arguments.what == "hook"):
            _print(call)
    else:
        _print(call)
    return 0


def _print(call: Invocation) -> None:
    given = call.arguments
    if given.selector is not None and given.what != "gates":
        raise BadInput("BadChoice", f"{given.what} takes no --selector", "It goes with gates.")
    is_for_fleet = given.what == "aliases" or (given.what == "flavors" and given.all)
    if (given.all or given.fleet) and not is_for_fleet:
        cause = f"{given.what} is printed for this host, and so takes no --all or --fleet"
        raise BadInput("BadChoice", cause, "They go with `aliases` and `flavors --all`.")
    if given.what in _NOVA_FILES and not is_for_fleet:
        _for_nova(call)
    elif given.passthrough or given.vgpu or given.partitions or given.partition:
        cause = f"{given.what} takes no --passthrough, --vgpu or --partitions here"
        raise BadInput("BadChoice", cause, f"They go with one host's {', '.join(_NOVA_FILES)}.")
    elif given.what == "flavors":
        _print_flavors(call, _fleet_plan(call))
    else:
        _OTHER_FILES[given.what](call)


def _print_objects(call: Invocation, objects: list[Json]) -> None:
    if call.arguments.format == "json":
        call.show({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        output.print_yaml(objects)


def _gates(call: Invocation) -> None:
    given = call.arguments.selector
    selector = selectors.parse(gates.DEFAULT_SELECTOR if given is None else given)
    _print_objects(call, gates.documents(selector))


def _alerts(call: Invocation) -> None:
    health, interval = call.settings.health, call.settings.discovery.interval
    runbook = call.arguments.runbook_url or alerts.RUNBOOK
    call.show(alerts.rules(health.rules, health.max_memory_use, interval, runbook), "yaml")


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
    socket = os.path.abspath(call.settings.api_socket)
    devices = os.path.join(origin_of(call.settings.discovery.sysroot), PCI_DEVICES)
    _print_text(call, hook_script.render(command, socket, devices))


def _kubevirt(call: Invocation) -> None:
    from node_agent.features.kubelet import offer

    document, warnings = offer.for_kubevirt(call.agent(settings=offer.with_a_plugin(call.settings)))
    output.print_warnings(warnings)
    call.show(document, "yaml")


def _layout(call: Invocation) -> None:
    from node_agent.features.generate import layout

    call.show(layout.document(call.agent()), "yaml")


def _for_nova(call: Invocation) -> None:
    from node_agent.features.generate import nova

    given = call.arguments
    agent = call.agent()
    plan = nova.plan(
        agent,
        given.passthrough,
        given.vgpu,
        given.live_migration,
        given.partitions,
        given.partition,
        given.one_time_use,
    )
    if given.what == "flavors":
        _print_flavors(call, plan)
    elif given.what == "provider-config":
        output.print_warnings(plan.warnings)
        call.show(provider_config.document(plan), "yaml")
    else:
        text = nova.text(agent, plan, given.output)
        output.print_warnings(plan.warnings)
        _print_text(call, text, warnings=plan.warnings)


def _fleet_plan(call: Invocation) -> Plan:
    objects = call.objects()
    survey = fleet_plan.Survey()
    for document in objects.hypervisors({}):
        survey.add(document)
    plan = survey.plan(dict(call.settings.discovery.model_traits), call.arguments.live_migration)
    plan.warnings += objects.notes if objects.is_saved else ()
    return plan


def _aliases(call: Invocation) -> None:
    plan = _fleet_plan(call)
    output.print_warnings(plan.warnings)
    _print_text(call, conf_text.for_controllers(plan), warnings=plan.warnings)


def _print_flavors(call: Invocation, plan: Plan) -> None:
    given = call.arguments
    options = flavors.Options(given.sizes, given.disk, given.cobaltcore, given.vcpus, given.ram)
    wanted = flavors.flavors(plan, options)
    output.print_warnings(plan.warnings)
    _print_text(call, flavors.render(wanted, plan), warnings=plan.warnings, flavors=wanted)


def _print_text(call: Invocation, text: str, **fields: object) -> None:
    if call.wants_table:
        print(text, end="")
    else:
        call.show({"text": text, **fields})


_OTHER_FILES: dict[str, Callable[[Invocation], None]] = {
    "crd": lambda call: _print_objects(call, [crd.hypervisor_crd(), crd.eviction_crd()]),
    "gates": _gates,
    "aliases": _aliases,
    "dashboard": lambda call: call.show(dashboard.document()),
    "crd-patch": lambda call: call.show(crd.deployed_patch()),
    "alerts": _alerts,
    "hook": _hook,
    "kubevirt": _kubevirt,
    "layout": _layout,
}
