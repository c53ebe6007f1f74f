"""Checks that the offered vendor VFIO functions carry vGPUs, of one type per resource class."""

import re
from collections.abc import Iterator, Mapping, Sequence

from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Function, Gpu
from node_agent.model.pci import PciAddress
from node_agent.model.text import listed
from node_agent.policy import memo
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.matching import Match

_GENERATED_CLASS = re.compile(r"CUSTOM_VGPU_NVIDIA_([0-9]+)")
_NARROW = "Offer only the VFs that carry the type: see `node-agent generate nova-conf`."


def check(context: AuditContext) -> Iterator[Finding]:
    for gpu in context.gpus:
        yield from _of_card(gpu, context.given_out(gpu), context.matches)


@memo.per_card
def _of_card(
    gpu: Gpu, given_out: Sequence[Function], matches: Mapping[PciAddress, Match]
) -> Sequence[Finding]:
    return list(_findings(gpu, given_out, matches))


def _findings(
    gpu: Gpu, given_out: Sequence[Function], matches: Mapping[PciAddress, Match]
) -> Iterator[Finding]:
    states = {f.address: f.vendor_vfio for f in given_out if f.vendor_vfio}
    blank = [address for address, state in states.items() if state.current == 0]
    if useless := [address for address in blank if not states[address].creatable]:
        message = f"{listed(useless)} is offered, but has no vGPU, and the card can create none."
        yield Finding(Code.VGPU_OVERCOMMITTED, gpu.address, message, _NARROW)
    elif blank:
        yield Finding(
            Code.VF_WITHOUT_VGPU_TYPE,
            gpu.address,
            f"{listed(blank)} is offered, but carries no vGPU, and Nova does not create one.",
            "Write the type's number to its nvidia/current_vgpu_type before a guest starts.",
        )
    by_class: dict[str, set[int]] = {}
    for address, state in states.items():
        if state.current and (found := matches.get(address)):
            by_class.setdefault(found.resource_class, set()).add(state.current)
    for name, types in by_class.items():
        promised = _GENERATED_CLASS.fullmatch(name)
        if len(types) > 1 or (promised and types != {int(promised[1])}):
            message = f"{gpu.address} offers vGPUs of type {listed(sorted(types))} as {name}."
            yield Finding(Code.VF_TYPES_MIXED, gpu.address, message, _NARROW)
