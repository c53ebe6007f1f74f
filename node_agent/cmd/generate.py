"""`generate`: files for the cluster."""

import argparse

from node_agent.cmd import output
from node_agent.publish import crd

FILES = ("crd", "crd-patch")


def generate(arguments: argparse.Namespace) -> int:
    if arguments.what == "crd-patch":
        output.print_document(arguments, crd.deployed_patch())
        return 0
    definitions = [crd.hypervisor_crd(), crd.eviction_crd()]
    if arguments.format == "json":
        output.print_document(arguments, {"apiVersion": "v1", "kind": "List", "items": definitions})
    else:
        output.print_yaml(definitions)
    return 0
