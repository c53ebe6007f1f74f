"""Vendor files, from the folder to Placement, the Hypervisor and Koordinator's Device."""

import json
import re

import pytest

from lab import faults, paths
from lab.waiting import until

SAMPLE = (paths.TEST_DATA / "vendor-file.json").read_text()
DEVICES = "/apis/scheduling.koordinator.sh/v1alpha1/devices"
PARTITIONS, LABEL = "scheduling.koordinator.sh/gpu-partitions", "node.koordinator.sh/gpu-"


@pytest.fixture
def folder(agent, host, tmp_path):
    for bus in ("91", "92"):
        host.add(f"0000:{bus}:00.0", "cabc:0370", "120000", numa=1)
    agent.configure(
        discovery={"sysroot": host.root, "interval": 3600},
        health={"hold_down": 0, "interval": 3600},
        vendor_files={"directory": tmp_path / "vendors"},
    )
    (tmp_path / "vendors").mkdir()
    return tmp_path / "vendors"


@pytest.fixture
def device(shared, kubernetes, agent, name):
    kubernetes.install(next(shared.glob("schemas/*_devices.yaml")).read_text())
    kubernetes.kubectl(
        "apply", "-f", str(paths.PROJECT / "deploy/components/koordinator/rights.yaml")
    )
    agent.configure(koordinator={"enabled": True})
    return lambda: kubernetes.get(f"{DEVICES}/{name}")


def test_a_file_is_seen_at_once_and_its_status_fences(cloud, placement, agent, folder, name):
    def on_offer():
        found = placement.names(name)[1:]
        return sum(
            v["reserved"] == 0 for each in found for v in placement.inventories(each).values()
        )

    folder.rmdir()
    with agent.running():
        cloud.wait_until_synced(name)
        folder.mkdir()
        (folder / "ex.json").write_text(SAMPLE)
        until(lambda: on_offer() == 2 and "CUSTOM_EXAMPLECHIP_EX_200_PRO" in placement.traits(name))
        (folder / "ex.json").write_text(SAMPLE.replace("true}", 'false, "errCode": "E 7"}', 1))
        until(lambda: on_offer() == 1)
        (folder / "ex.json").write_text(SAMPLE[:100])
        until(
            lambda: "ex.json cannot be used" in cloud.conditions(name)["GPUAuditPassed"]["message"]
        )
    agent.json("sync")
    assert (on_offer(), cloud.gpu(name, "0000:91:00.0")["healthReason"]) == (1, "VendorReported")
    (folder / "ex.json").write_text(SAMPLE)
    agent.json("sync")
    assert on_offer() == 2


def test_the_device_object(cloud, kubernetes, agent, folder, device, name):
    node = kubernetes.call("POST", "/api/v1/nodes", {"metadata": {"name": name}})
    (folder / "ex.json").write_text(SAMPLE)
    agent.json("fence", "92:00.0", "--reason", "fan")
    metadata, (first, second) = device()["metadata"], device()["spec"]["devices"]
    labels = {"vendor": "examplechip", "model": "EX-200-Pro", "partition-policy": "Honor"}
    assert metadata["labels"] == {LABEL + key: value for key, value in labels.items()}
    table = {"2": [{"minors": [0, 1], "gpuLinkType": "ExLink", "allocationScore": 1}]}
    assert json.loads(metadata["annotations"][PARTITIONS]) == table
    assert metadata["ownerReferences"][0]["uid"] == node["metadata"]["uid"]
    assert first["topology"] == {
        "busID": "0000:91:00.0",
        "nodeID": 1,
        "pcieID": "pci0000:91",
        "socketID": -1,
    }
    assert (first["resources"]["koordinator.sh/gpu-memory"], first["health"]) == ("48Gi", True)
    assert (second["health"], second["conditions"][0]["reason"]) == (False, "Fenced")
    assert cloud.conditions(name)["GPUKoordinatorSynced"]["status"] == "True"
    assert agent.json("sync")["changes"] == []
    agent.json("withdraw")
    assert not kubernetes.answers(f"{DEVICES}/{name}")


def test_both_examples_of_koordinators_proposal(shared, cloud, agent, folder, device, name):
    proposal = next(shared.glob("seeds/000*")).read_text()
    for index, text in enumerate(re.findall(r"```json\n(.*?)```", proposal, re.S)):
        (folder / f"{index}.json").write_text(text)
    assert agent.json("sync")["warnings"] == []
    ascend, tesla = device()["spec"]["devices"]
    assert (ascend["health"], ascend["resources"]["huawei.com/npu-core"]) == (True, "32")
    assert (tesla["health"], tesla["conditions"][0]["reason"]) == (False, "XID74")
    assert json.loads(device()["metadata"]["annotations"][PARTITIONS]).keys() == {"3", "4"}
    assert "CUSTOM_HUAWEI_ASCEND_910B" in cloud.placement.traits(name)
    assert cloud.conditions(name)["GPUHealthy"]["reason"] == "Unhealthy"


@pytest.mark.parametrize(
    "text", ["芯片", '-"a/b" {{x}}\n' * 40, "gpu unhealthy", "9"], ids=range(4)
)
def test_a_vendors_text_stays_text(placement, agent, folder, device, name, text):
    status = {"healthy": False, "errCode": text, "errMessage": text}
    (folder / "x").write_text(
        json.dumps({"vendor": "芯", "model": text, "uuid": text, "minor": 0, "status": status})
    )
    agent.json("sync")
    assert device()["spec"]["devices"][0]["conditions"][0]["status"] == "False"
    assert "CUSTOM_GPU_UNHEALTHY" not in placement.traits(name)


def test_a_koordlet_that_writes_the_object_is_reported_and_not_fought(
    cloud, kubernetes, agent, folder, device, name
):
    (folder / "ex.json").write_text(SAMPLE)
    agent.json("sync")
    theirs = device() | {"spec": {"devices": [{"id": "theirs", "health": True}]}}
    kubernetes.call("PUT", f"{DEVICES}/{name}", theirs, params={"fieldManager": "koordlet"})
    assert "koordlet writes the Device" in agent.json("sync")["warnings"][0]
    assert cloud.conditions(name)["GPUKoordinatorSynced"]["reason"] == "DeviceHasAnotherWriter"
    agent.json("withdraw")
    assert device()["spec"] == theirs["spec"]


def test_a_device_that_koordlet_empties_is_reported_and_not_fought(
    cloud, kubernetes, agent, folder, device, name
):
    (folder / "ex.json").write_text(SAMPLE)
    agent.json("sync")
    emptied = device() | {"spec": {}}
    emptied["metadata"] |= {"labels": None, "annotations": None}
    kubernetes.call("PUT", f"{DEVICES}/{name}", emptied, params={"fieldManager": "koordlet"})
    assert "gate Accelerators" in agent.json("sync")["warnings"][0]
    condition = cloud.conditions(name)["GPUKoordinatorSynced"]
    assert (condition["status"], condition["reason"]) == ("False", "DeviceEmptied")
    assert not device().get("spec")
    kubernetes.call("DELETE", f"{DEVICES}/{name}")
    agent.json("sync")
    assert len(device()["spec"]["devices"]) == 2


def test_a_minor_is_the_drivers_own_and_never_a_guess(cloud, agent, host, folder, device, name):
    def minors():
        return {
            e["topology"]["busID"]: (e["minor"], e["health"]) for e in device()["spec"]["devices"]
        }

    first, second, third, on_vfio = (f"0000:{bus}:00.0" for bus in ("21", "22", "23", "20"))
    host.add(on_vfio, "10de:20f1", driver="vfio-pci")
    for address, minor in ((first, 2), (second, 0), (third, 1)):
        host.add(address, "10de:20f1", driver="nvidia")
        information = f"Bus Location: \t {address}\nDevice Minor: \t {minor}\nGPU Excluded:\t No"
        host.write(host.root / "proc/driver/nvidia/gpus" / address, information=information)
    counted_in_bus_order = [
        {"vendor": "nvidia", "model": "A100", "uuid": f"GPU-{n}", "minor": n}
        | {"topology": {"busID": address, "p2pLinks": [{"peerMinor": 1 - n}]}}
        for n, address in enumerate((first, second))
    ]
    (folder / "pair.json").write_text(json.dumps(counted_in_bus_order))
    agent.configure(health={"grace": 0})
    with agent.running():
        condition = until(lambda: cloud.conditions(name).get("GPUKoordinatorSynced"))
        assert f"gives a minor: {on_vfio}." in condition["message"]
        assert minors() == {first: (2, True), second: (0, True), third: (1, True)}
        table = json.loads(device()["metadata"]["annotations"][PARTITIONS])
        assert [each["minors"] for each in table["2"]] == [[0, 2]]
        faults.fall_off_bus(host, third)
        (host.root / "proc/driver/nvidia/gpus" / third / "information").unlink()
        agent.announce_change()
        until(lambda: minors() == {first: (2, True), second: (0, True), third: (1, False)})


@pytest.mark.parametrize("part", ["devices", "partitions"])
def test_vendor_files_that_do_not_fit_hold_back_nothing_else(
    cloud, agent, folder, device, name, part
):
    def large(number):
        links = [{"peerMinor": f"{peer},{peer + 1}", "type": "L" * 200} for peer in range(60)]
        resources = {f"example.org/{'r' * 50}-{each}": 1 for each in range(32)}
        bulk = {"resources": resources} if part == "devices" else {"topology": {"p2pLinks": links}}
        return {"vendor": "v", "model": "m", "uuid": f"L-{number}", "minor": 100 + number, **bulk}

    count = 170 if part == "devices" else 10
    for index in range(3):
        found = [large(count * index + each) for each in range(count)]
        (folder / f"a-{index}.json").write_text(json.dumps(found))
    (folder / "ex.json").write_text(SAMPLE.replace("true}", 'false, "errCode": "E7"}', 1))
    done = agent.command("sync")
    assert (done.returncode, "a-2.json. The rest is in sync" in done.stderr) == (1, True), (
        done.stderr
    )
    health = {each["id"]: each["health"] for each in device()["spec"]["devices"]}
    assert (health["EX-0"], health["EX-1"], health["L-0"]) == (False, True, True)
    assert cloud.conditions(name)["GPUKoordinatorSynced"]["reason"] == "DeviceTooLarge"
    assert cloud.gpu(name, "0000:91:00.0")["healthReason"] == "VendorReported"
