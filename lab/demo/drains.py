"""Two more hosts, and two drains: one that fits and one that does not."""

from pathlib import Path

from lab import guests, hosts
from lab.agent import Agent
from lab.cloud import Cloud
from lab.demo.show import heading, print_wrapped, run
from lab.waiting import until

_BUSY, _SPARE = "hv-busy", "hv-spare"


def demonstrate(cloud: Cloud, folder: Path, service: Agent) -> None:
    heading("Two more hosts join: one with four A100s in use, and one that is empty")
    busy_host = hosts.empty_server(folder / _BUSY)
    cards = [f"0000:{bus}:00.0" for bus in ("31", "4b", "b1", "ca")]
    for card in cards:
        hosts.add_a100(busy_host, card)
    busy = cloud.enrol(folder / f"{_BUSY}-agent", _BUSY, busy_host.root)
    busy.set_guests(
        guests.domain("training-1", *cards[:2]), guests.domain("training-2", *cards[2:])
    )
    spare_host = hosts.mixed_server(folder / _SPARE)
    spare = cloud.enrol(folder / f"{_SPARE}-agent", _SPARE, spare_host.root)
    spare.set_guests()
    for each in (busy, spare):
        checks = each.json("onboard")["checks"]
        passed = sum(check["result"] == "pass" for check in checks)
        print(f"{each.name} is onboarded: {passed} checks passed, {len(checks) - passed} skipped.")
    run(service, "fleet")
    run(service, "preflight")
    run(service, "preflight", "--host", _BUSY)
    heading(f"{service.name} goes into maintenance, and the service answers by itself")
    path = cloud.kubernetes.path(service.name)
    cloud.kubernetes.merge(path, {"spec": {"maintenance": "auto"}})
    answer = until(lambda: cloud.conditions(service.name).get("GPUEvictable"))
    print_wrapped(f"GPUEvictable={answer['status']}: ", [answer["message"]])
    cloud.kubernetes.merge(path, {"spec": {"maintenance": ""}})


def plan_rollout(service: Agent) -> None:
    flavor = ("resources1:CUSTOM_PCI_10DE_20F1=1", "trait:CUSTOM_NVIDIA_H100_80GB=required")
    run(service, "explain", "--property", *flavor)
    run(service, "rollout")
