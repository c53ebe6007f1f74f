"""`generate`: files for the cluster and for Nova."""

import argparse
import dataclasses

from node_agent.cmd import output, settings
from node_agent.cmd.parser import NOVA_FILES
from node_agent.conf import health
from node_agent.model.errors import BadInput
from node_agent.operations import generate as operation
from node_agent.policy import alerts
from node_agent.policy.generate import flavors, nova_conf, provider_config
from node_agent.publish import crd


def generate(arguments: argparse.Namespace) -> int:
    if arguments.what in NOVA_FILES:
        _for_nova(arguments)
    elif arguments.passthrough or arguments.vgpu:
        remedy = f"They go with {', '.join(NOVA_FILES)}."
        raise BadInput("BadChoice", f"{arguments.what} takes no --passthrough or --vgpu", remedy)
    elif arguments.what == "crd-patch":
        output.print_document(arguments, crd.deployed_patch())
    elif arguments.what == "alerts":
        _alerts(arguments)
    else:
        _definitions(arguments)
    return 0


def _alerts(arguments: argparse.Namespace) -> None:
    conf = settings.load(arguments)
    arguments.format = "json" if arguments.format == "json" else "yaml"
    rules = alerts.rules(health.rules(conf), conf.health.max_memory_use, conf.discovery.interval)
    output.print_document(arguments, rules)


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
    )
    output.print_warnings(plan.warnings)
    if arguments.what == "provider-config":
        arguments.format = "json" if arguments.format == "json" else "yaml"
        output.print_document(arguments, provider_config.document(plan))
        return
    text = flavors.render(plan) if arguments.what == "flavors" else nova_conf.render(plan)
    if output.for_people(arguments):
        print(text, end="")
        return
    document: dict[str, object] = {"text": text, "warnings": plan.warnings}
    if arguments.what == "flavors":
        document["flavors"] = [dataclasses.asdict(each) for each in flavors.flavors(plan)]
    output.print_document(arguments, document)
