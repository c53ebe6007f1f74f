"""`fabric`."""

import argparse
import os
import sys

from node_agent.cmd import output, settings
from node_agent.cmd.publish import report
from node_agent.conf import loader
from node_agent.features.fabric import direct, hook
from node_agent.features.fabric.manager import Manager
from node_agent.model.errors import AgentError
from node_agent.model.outcome import Change


def partitions(arguments: argparse.Namespace) -> int:
    conf = settings.load(arguments)
    # Whoever may write the state makes the agent remember the module ids.
    folder = conf.state_path
    may_write = os.access(folder if os.path.exists(folder) else os.path.dirname(folder), os.W_OK)
    document, result = direct.orders(conf, dry_run=not may_write).partitions()
    output.print_warnings(result.warnings)
    if not output.for_people(arguments):
        output.print_document(arguments, document | {"warnings": result.warnings})
        return 0
    rows = (
        (
            *(each["partitionId"], each["size"], each["state"]),
            ",".join(map(str, each["modules"])),
            ",".join(gpu.removeprefix("0000:").removesuffix(":00.0") for gpu in each["gpus"]),
            f"no: {each['whyNot']}" if "whyNot" in each else "yes",
        )
        for each in document["partitions"]
    )
    output.print_table(("ID", "SIZE", "STATE", "MODULES", "BUSES", "FREE"), rows)
    return 0


def activate(arguments: argparse.Namespace) -> int:
    orders = direct.orders(settings.load(arguments), arguments.dry_run)
    document, result = orders.activate(
        arguments.size, arguments.partition, arguments.strategy, arguments.dry_run
    )
    already = f"Partition {document['partitionId']} is active already."
    return report(arguments, result, document, nothing=already)


def deactivate(arguments: argparse.Namespace) -> int:
    orders = direct.orders(settings.load(arguments), arguments.dry_run)
    document, result = orders.deactivate(arguments.id, arguments.force, arguments.dry_run)
    return report(arguments, result, document, nothing=f"Partition {arguments.id} is not active.")


def recover(arguments: argparse.Namespace) -> int:
    orders = direct.orders(settings.load(arguments), arguments.dry_run)
    document, result = orders.recover(arguments.dry_run)
    return report(arguments, result, document, nothing="Nothing to recover.")


def libvirt_hook(arguments: argparse.Namespace) -> int:
    """It prints no result: for some operations libvirt would take that for the guest's XML."""
    if not (step := hook.STEPS.get(arguments.operation)):
        return 0
    guest = hook.parse(sys.stdin.buffer.read())
    try:
        conf = settings.load(arguments)
    except AgentError:
        # A broken file must not keep a guest from starting that has only a network card.
        plain = loader.load(loader.Sources([os.devnull], sysroot=arguments.sysroot))
        if hook.concerns(hook.read_host(plain), guest):
            raise
        return 0
    if conf.fabric.enabled and (facts := hook.concerns(hook.read_host(conf), guest)):
        step(Manager(conf), facts, guest, _tell)
    return 0


def _tell(change: Change) -> None:
    print(change, file=sys.stderr)
