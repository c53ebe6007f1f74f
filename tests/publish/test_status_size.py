"""Whatever makes the status large, every GPU's health and every fence still go out."""

import json

import pytest

from lab import faults
from node_agent.policy import status_size

ONE = "0000:b1:00.0"
FENCES = [{"pciAddress": ONE}]


def published(kubernetes, name):
    status = kubernetes.hypervisor(name)["status"]
    broken = [each["pciAddress"] for each in status["gpuDevices"] if each["health"] == "Unhealthy"]
    assert broken == [each["pciAddress"] for each in status["gpu"]["fences"]] == [ONE]
    conditions = {each["type"]: each for each in status["conditions"]}
    assert f"{ONE} is Unhealthy" in conditions["GPUHealthy"]["message"]
    assert conditions["GPUHypervisorSynced"]["reason"] == "StatusTooLarge"
    return status["gpu"], conditions["GPUHypervisorSynced"]["message"]


def test_a_flood_of_vendor_devices_hides_no_broken_card(agent, mixed, kubernetes, name, tmp_path):
    (folder := tmp_path / "vendors").mkdir()
    device = {"vendor": "<" * 200, "model": "&" * 200, "status": {"healthy": False}}
    for number in range(32):
        devices = [device | {"uuid": f"{number}-{n}"} for n in range(256)]
        (folder / f"{number}.json").write_text(json.dumps(devices))
    agent.configure(vendor_files={"directory": folder}, placement={"enabled": False})
    faults.log_xid(mixed, ONE, 48)

    assert "cannot be reached" not in agent.command("sync").stderr

    gpu, message = published(kubernetes, name)
    assert f"{1024 - len(gpu['vendorDevices'])} of the 1024 gpu.vendorDevices" in message
    assert {"mobility", "topology", "findings"} <= gpu.keys()


def test_an_object_that_another_writer_has_filled_still_gets_the_health(
    agent, mixed, kubernetes, name, tmp_path
):
    (folder := tmp_path / "vendors").mkdir()
    devices = [{"vendor": "v", "model": "m" * 150, "uuid": str(n)} for n in range(256)]
    (folder / "a.json").write_text(json.dumps(devices))
    agent.configure(vendor_files={"directory": folder}, placement={"enabled": False})
    faults.log_xid(mixed, ONE, 48)
    other = {"type": "Other", "status": "True", "reason": "Other", "message": "x" * 32_000}
    other["lastTransitionTime"] = "2026-01-01T00:00:00Z"
    conditions = [other | {"type": f"Other{n}"} for n in range(47)]
    full = kubernetes.hypervisor(name) | {"status": {"conditions": conditions}}
    kubernetes.call("PUT", f"{kubernetes.path(name)}/status", full)
    try:
        agent.command("sync")
        gpu, message = published(kubernetes, name)
    finally:
        kubernetes.call("DELETE", kubernetes.path(name))
    assert ("vendorDevices" in gpu, "gpu.vendorDevices" in message) == (False, True)


@pytest.mark.parametrize("part", ["guests", "devices", "mobility", "ofANewFeature"])
def test_only_the_part_that_has_grown_is_left_out(part):
    gpu = {"fences": FENCES, "kernel": "6.12", "guestsKnown": True}
    fields = {"gpuDevices": FENCES, "gpu": gpu | {part: ["<" * 200] * 1000}}
    fitted, verdict = status_size.fit(fields)
    assert fitted == {"gpuDevices": FENCES, "gpu": gpu | {"guestsKnown": part != "guests"}}
    assert f"left out: gpu.{part}." in verdict.message
    assert status_size.fit(fitted) == (fitted, None)


def test_a_card_with_endless_types_keeps_its_entry():
    card = {"pciAddress": ONE, "health": "Unhealthy", "mdevTypes": [], "vgpuTypes": []}
    large = card | {"mdevTypes": [{"name": "x" * 200}] * 9000}
    fitted, verdict = status_size.fit({"gpuDevices": [large], "gpu": {}})
    assert (fitted["gpuDevices"], "vGPU types" in verdict.message) == ([card], True)
