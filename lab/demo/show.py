"""Prints what the servers hold."""

import textwrap

from lab.agent import Agent
from lab.cloud import Cloud
from lab.servers.placement import Placement
from node_agent.cmd.output import print_table

NAME = "hv-demo"


def heading(text: str) -> None:
    print(f"\n==> {text}")


def print_wrapped(label: str, words: list[str]) -> None:
    print(
        textwrap.fill(
            label + " ".join(words), 110, subsequent_indent="    ", break_on_hyphens=False
        )
    )


def run(agent: Agent, *command: str) -> None:
    heading(f"node-agent {' '.join(command)}")
    done = agent.command(*command)
    print(f"{done.stdout}{done.stderr}(exit status {done.returncode})")


def show_log(service: Agent, seen: int) -> None:
    for line in service.log().splitlines()[seen:]:
        print_wrapped(f"  {line.split()[1]} ", [line.partition("[-] ")[2]])


def show_cloud(cloud: Cloud) -> None:
    heading("The Hypervisor object, read back from kube-apiserver")
    print(cloud.kubernetes.kubectl("get", "hypervisors"))
    hypervisor = cloud.kubernetes.hypervisor(NAME)
    status = hypervisor["status"]
    holders: dict[str, list[str]] = {}
    for guest in status["gpu"].get("guests", ()):
        for device in guest["devices"]:
            state = "" if guest["running"] else " (shut off)"
            holders.setdefault(device["gpu"], []).append(guest["name"] + state)
    fields = ("pciAddress", "vendor", "model", "driver", "numaNode", "iommuGroup", "health")
    rows = [
        (
            *map(device.get, fields),
            len(device["mdevTypes"] + device["vgpuTypes"]) or None,
            ", ".join(holders.get(device["pciAddress"], ())),
        )
        for device in status["gpuDevices"]
    ]
    print_table((*fields, "vGPU types", "guests"), rows)
    print()
    print_wrapped("spec.customTraits: ", hypervisor["spec"].get("customTraits", ()))
    for each in status["conditions"]:
        print_wrapped(f"{each['type']}={each['status']}: ", [each["message"]])
    heading("The provider tree, read back from Placement")
    _show_tree(cloud.placement)


def _show_tree(placement: Placement) -> None:
    print_wrapped(f"{NAME}: ", sorted(placement.traits(NAME)))
    totals = placement.totals(NAME)
    for index, (suffix, inventory) in enumerate(totals.items(), 1):
        name = f"{NAME}_{suffix}"
        amounts = " ".join(f"{kind}={total}" for kind, total in inventory.items())
        branch = "`--" if index == len(totals) else "|--"
        print(f"{branch} {name:<25} {amounts:<23}", *sorted(placement.traits(name)))
