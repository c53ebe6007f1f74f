"""`generate`: files for the cluster, Nova, libvirt and KubeVirt."""

import argparse
import dataclasses
import os
import sys

from node_agent.cmd import output, settings
from node_agent.cmd.parser import NOVA_FILES
from node_agent.conf import api, health
from node_agent.features.fabric import hook_script
from node_agent.features.generate import nova as operation
from node_agent.features.generate.policy import alerts, crd, flavors, nova_conf, provider_config
from node_agent.model.errors import BadInput


def generate(arguments: argparse.Namespace) -> int:
    if arguments.what in NOVA_FILES:
        _for_nova(arguments)
    elif arguments.passthrough or arguments.vgpu or arguments.partitions or arguments.partition:
        cause = f"{arguments.what} takes no --passthrough, --vgpu or --partitions"
        raise BadInput("BadChoice", cause, f"They go with {', '.join(NOVA_FILES)}.")
    elif arguments.what == "hook":
        _hook(arguments)
    elif arguments.what == "kubevirt":
        _kubevirt(arguments)
    elif arguments.what == "crd-patch":
        output.print_document(arguments, crd.deployed_patch())
    elif arguments.what == "alerts":
        _alerts(arguments)
    else:
        _definitions(arguments)
    return 0


def _hook(arguments: argparse.Namespace) -> None:
    """libvirt runs it with its own PATH and folder."""
    installed = os.path.basename(sys.argv[0]) == "node-agent"
    command = [os.path.abspath(sys.argv[0])] if installed else [sys.executable, "-m", "node_agent"]
    for flag, paths in (
        ("--config-file", arguments.config_file),
        ("--config-dir", arguments.config_dir),
        ("--sysroot", filter(None, [arguments.sysroot])),
    ):
        command += (f"{flag}={os.path.abspath(path)}" for path in paths)
    text = hook_script.render(command, os.path.abspath(api.socket_path(settings.load(arguments))))
    if output.for_people(arguments):
        print(text, end="")
    else:
        output.print_document(arguments, {"text": text})


def _kubevirt(arguments: argparse.Namespace) -> None:
    from node_agent.features.kubelet import offer

    document, warnings = offer.for_kubevirt(settings.load(arguments))
    output.print_warnings(warnings)
    _print_yaml_or_json(arguments, document)


def _print_yaml_or_json(arguments: argparse.Namespace, document: object) -> None:
    arguments.format = "json" if arguments.format == "json" else "yaml"
    output.print_document(arguments, document)


def _alerts(arguments: argparse.Namespace) -> None:
    conf = settings.load(arguments)
    rules = alerts.rules(health.rules(conf), conf.health.max_memory_use, conf.discovery.interval)
    _print_yaml_or_json(arguments, rules)


def _definitions(arguments: argparse.Namespace) -> None:
    definitions = [crd.hypervisor_crd(), crd.eviction_crd()]
    if arguments.format == "json":
        output.print_document(arguments, {"apiVersion": "v1", "kind": "List", "items": definitions})
    else:
        output.print_yaml(definitions)


def _for_nova(arguments: argparse.Namespace) -> None:
    plan = operation.plan(
        settings.load(arguments),
        arguments.passthrough,
        arguments.vgpu,
        arguments.mixed_fleet,
        arguments.live_migration,
        arguments.partitions,
        arguments.partition,
    )
    output.print_warnings(plan.warnings)
    if arguments.what == "provider-config":
        _print_yaml_or_json(arguments, provider_config.document(plan))
        return
    text = flavors.render(plan) if arguments.what == "flavors" else nova_conf.render(plan)
    if output.for_people(arguments):
        print(text, end="")
        return
    document: dict[str, object] = {"text": text, "warnings": plan.warnings}
    if arguments.what == "flavors":
        document["flavors"] = [dataclasses.asdict(each) for each in flavors.flavors(plan)]
    output.print_document(arguments, document)
