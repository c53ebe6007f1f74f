"""Health and fences, as the status and the commands show them."""

from collections.abc import Mapping

from node_agent.model.gpu import Health
from node_agent.model.health import Effect, GpuHealth, HostHealth
from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json, known
from node_agent.model.text import counted, timestamp
from node_agent.policy.health import effects


def fences(
    health: HostHealth, reported: Mapping[PciAddress, Effect], with_placement: bool
) -> list[Json]:
    listed = []
    for address, gpu in health.gpus.items():
        if fence := gpu.fence:
            effect = effects.of_fence(fence, reported.get(address), with_placement)
            listed.append(
                known(
                    pciAddress=str(address),
                    sources=list(fence.sources),
                    reason=fence.reason,
                    since=timestamp(fence.since),
                    until=fence.until,
                    liftsAt=timestamp(fence.lifts_at) if fence.lifts_at else None,
                    enforced=gpu.is_fenced,
                    effective=effect.effective,
                    method=effect.method,
                    dependsOn=effect.depends_on,
                )
            )
    return listed


def published_effects(status: Mapping[str, Json], health: HostHealth) -> dict[PciAddress, Effect]:
    """Return the effects in the object's status, which stand until Placement is read again."""
    listed = (status.get("gpu") or {}).get("fences") or ()
    earlier = {each.get("pciAddress"): each for each in listed if each.get("enforced")}
    return {
        address: Effect(bool(each.get("effective")), each.get("dependsOn", ""), each.get("method"))
        for address in health.fenced
        if (each := earlier.get(str(address)))
    }


def verdict(health: HostHealth) -> Verdict:
    gpus = list(health.gpus.values())
    faulty = [
        gpu for level in (Health.UNHEALTHY, Health.DEGRADED) for gpu in gpus if gpu.health is level
    ]
    lines = [*health.others, *map(_line, faulty)]
    lines = lines or [f"No fault is known on {counted(len(gpus), 'GPU')}."]
    lines += (f"{gpu.address} is fenced." for gpu in gpus if gpu.is_fenced and gpu not in faulty)
    message = " ".join((*lines, *health.notes))
    if health.others or faulty:
        worst = Health.UNHEALTHY if health.others else faulty[0].health
        return Verdict(False, worst.value, message)
    return Verdict(True, "HealthyWithNotes" if health.notes else "Healthy", message)


def _line(gpu: GpuHealth) -> str:
    standing = " and fenced" if gpu.is_fenced else " but not fenced" if gpu.fence else ""
    return f"{gpu.address} is {gpu.health}{standing}. {gpu.message}"
