"""The packaged agent under systemd, on a real kernel in QEMU. The tests share one guest."""

import json
import re
import time
import uuid

import pytest

from lab import guests
from lab.rig import install
from lab.rig.install import (
    GPU_IDS,
    HOT_PLUGGED,
    MDEV_PARENT,
    NAME,
    SWITCHED,
    WITH_AER,
    WITH_AUDIO,
    WITH_VFS,
)
from node_agent.host.libvirt import documents
from node_agent.model.pci import PciAddress

pytestmark = pytest.mark.xdist_group("kernel")

DEVICES = "/sys/bus/pci/devices"
AUDIO = "0000:21:00.1"


class Rig:
    def __init__(self, guest, cloud):
        self.guest, self.cloud, self.output, self.wait = guest, cloud, guest.output, guest.wait

    def api(self, method, path):
        socket = "--unix-socket /var/lib/node-agent/api.sock"
        return json.loads(self.output(f"curl -sS {socket} -X {method} http://agent/v1/{path}"))

    def gpu(self, address):
        return self.cloud.gpu(NAME, address)

    def bind(self, address, driver):
        self.output(
            f"cd {DEVICES}/{address}; echo {driver or ''} >driver_override;"
            f"[ ! -e driver ] || echo {address} >driver/unbind;"
            + (f"modprobe {driver}; echo {address} >/sys/bus/pci/drivers_probe" if driver else "")
        )

    def unit(self, name):
        return self.output(f"systemctl show node-agent -P {name}")

    def mdevs(self):
        return self.output("ls /sys/bus/mdev/devices").split()

    def picture(self):
        """All that the agent has published, as long as it is in sync."""
        placement, hypervisor = self.cloud.placement, self.cloud.kubernetes.hypervisor(NAME)
        status = hypervisor.get("status", {})
        for cell in status.get("gpu", {}).get("libvirt", {}).get("cells", ()):
            del cell["memoryMiB"]  # Each boot may put the kernel itself in another node.
        status.get("gpu", {}).pop("history", None)  # It only grows.
        return {
            "spec": hypervisor["spec"],
            "gpus": status.get("gpuDevices"),
            "details": status.get("gpu"),
            "conditions": {each["type"]: each["reason"] for each in status.get("conditions", ())},
            "providers": {
                name: (
                    placement.find(name)["uuid"],
                    placement.traits(name),
                    placement.inventories(name),
                )
                for name in placement.names(NAME)
            },
        }

    def settled_picture(self):
        """One change can take several writes of the status."""
        first = self.picture()
        time.sleep(5)
        return first if first == self.picture() else None

    def has_published(self):
        script = "curl -s --unix-socket /var/lib/node-agent/api.sock http://agent/metrics"
        metrics = self.guest.run(script, check=False)[1]
        return {"hypervisor", "placement"} <= set(re.findall(r'publisher_up.*"(\w+)"} 1', metrics))


@pytest.fixture(scope="module")
def rig(cloud, package):
    with install.new_guest(package, cloud) as guest:
        made = Rig(guest, cloud)
        assert guest.run("command -v python3 pip gcc", check=False)[1] == ""
        guest.run("systemctl is-system-running --wait; virsh -q nodedev-list")
        install.install(guest, cloud)
        made.wait(
            lambda: cloud.conditions(NAME).get("GPUPlacementSynced", {}).get("status") == "True"
        )
        yield made
        assert "Traceback" not in guest.output("journalctl -u node-agent -o cat")


def test_discovery_agrees_with_lspci_and_virsh(rig):
    rig.output(
        f"modprobe nvme; until [ -e /dev/nvme0 ]; do sleep 0.2; done;"
        f"cd {DEVICES}/{WITH_VFS}; echo 0 >sriov_drivers_autoprobe; echo 2 >sriov_numvfs"
    )
    rig.wait(
        lambda: rig.cloud.kubernetes.hypervisor(NAME)["status"]["gpu"]["devices"][1].get(
            "vfs", [0]
        )[1:]
    )
    found = json.loads(rig.output("node-agent discover --format json"))
    blocks = rig.output("lspci -Dnkvmm").split("\n\n")
    listed = [dict(line.split(":\t") for line in block.splitlines()) for block in blocks]
    vfs = ["0000:22:00.1", "0000:22:00.2"]
    expected = {
        each["Slot"]: (
            each["Vendor"],
            each["Device"],
            each.get("Driver"),
            int(each["NUMANode"]),
            int(each["IOMMUGroup"]),
        )
        for each in listed
        if f"{each['Vendor']}:{each['Device']}" in GPU_IDS and each["Slot"] not in vfs
    }
    assert list(expected) == [WITH_AUDIO, WITH_VFS, SWITCHED, MDEV_PARENT, WITH_AER]
    fields = ("vendorId", "productId", "driver", "numaNode", "iommuGroup")
    assert {g["pciAddress"]: tuple(map(g.get, fields)) for g in found["gpuDevices"]} == expected
    assert [vf["pciAddress"] for vf in found["gpu"]["devices"][1]["vfs"]] == vfs
    assert found["gpu"]["devices"][0]["iommuGroupMembers"][0]["pciAddress"] == AUDIO
    assert ([cell["id"] for cell in found["gpu"]["libvirt"]["cells"]], found["warnings"]) == (
        [0, 1],
        [],
    )
    for gpu in found["gpuDevices"]:
        name = PciAddress.parse(gpu["pciAddress"]).node_device
        device = documents.parse_node_device(rig.output(f"virsh nodedev-dumpxml {name}"))
        assert (device.numa_node, device.iommu_group) == (gpu["numaNode"], gpu["iommuGroup"])
        assert device.mdev_available == {
            t["name"]: t["availableInstances"] for t in gpu["mdevTypes"]
        }
    assert [t["maxInstances"] for t in rig.gpu(MDEV_PARENT)["mdevTypes"]] == [4, 2]
    rig.output(f"echo 0 >{DEVICES}/{WITH_VFS}/sriov_numvfs; rmmod nvme")
    rig.wait(lambda: "driver" not in rig.gpu(WITH_VFS))


def test_the_unit_is_confined_and_reloads(rig):
    def exposure(arguments):
        return float(
            re.findall(r": (\d+\.\d)", rig.output(f"systemd-analyze security {arguments}"))[-1]
        )

    drop_ins = "/usr/share/hypervisor-node-agent/drop-ins/"
    rig.output(
        f"cd /tmp; cp /usr/lib/systemd/system/node-agent.service plain.service;"
        f"cat plain.service $(ls {drop_ins}* | grep -v -e layout -e nova) >all.service;"
        f"cat all.service {drop_ins}{{layout,nova}}.conf >layout.service"
    )
    figures = [
        exposure(each)
        for each in (
            "--offline=yes /tmp/plain.service",
            "node-agent",
            "--offline=yes /tmp/all.service",
            "--offline=yes /tmp/layout.service",
        )
    ]
    print(
        "exposure: alone, as installed, with the other drop-ins, with layout.conf and nova.conf:",
        figures,
        "memory:",
        rig.unit("MemoryPeak"),
    )
    assert (max(figures[:2]) < 2.5, figures[2] <= 3, figures[3] < 4) == (True, True, True)
    assert rig.cloud.conditions(NAME)["GPUHealthy"]["reason"] == "Healthy"
    rig.output(
        "printf '[nova]\\nversion = 2025.1\\n' >>/etc/node-agent/node-agent.conf;"
        "systemctl reload node-agent"
    )
    rig.wait(lambda: rig.picture()["details"]["mobility"].get("novaVersion"))
    assert rig.unit("NRestarts") == "0"


def test_hot_plug_rebind_and_unplug_arrive_by_uevent(rig):
    # Its events would wake the agent too.
    rig.output("systemctl stop 'libvirtd*'")
    rig.guest.monitor("device_add", driver="bochs-display", id="new", bus="port4", romfile="")
    assert rig.wait(lambda: rig.gpu(HOT_PLUGGED))["numaNode"] == 1
    rig.bind(HOT_PLUGGED, "vfio-pci")
    rig.wait(lambda: rig.gpu(HOT_PLUGGED).get("driver") == "vfio-pci")
    rig.bind(HOT_PLUGGED, None)
    rig.wait(lambda: "driver" not in rig.gpu(HOT_PLUGGED))
    assert HOT_PLUGGED not in rig.cloud.fences(NAME)
    rig.guest.monitor("device_del", id="new")
    rig.wait(lambda: rig.cloud.fences(NAME).get(HOT_PLUGGED, {}).get("effective"))
    assert rig.gpu(HOT_PLUGGED)["healthReason"] == "DeviceGone"
    assert rig.api("DELETE", f"gpus/{HOT_PLUGGED}")["errors"] == []
    assert rig.cloud.conditions(NAME)["GPUDiscovered"]["reason"] == "LibvirtUnreachable"
    rig.output("systemctl start libvirtd")
    rig.wait(lambda: rig.cloud.conditions(NAME)["GPUDiscovered"]["reason"] == "Discovered")


def test_pcie_errors_and_xids_change_health(rig):
    def events():
        return [each["reason"] for each in rig.cloud.events(NAME) if WITH_AER in each["message"]]

    def inject(error):
        rig.guest.monitor(
            "human-monitor-command", **{"command-line": f"pcie_aer_inject_error aer {error}"}
        )

    inject("POISON_TLP")
    rig.wait(lambda: events() == ["GPUDegraded", "GPUHealthy"])
    inject("MALF_TLP")
    rig.wait(lambda: events()[2:] == ["GPUUnhealthy", "GPUFenced", "GPUHealthy", "GPUUnfenced"])
    rig.output(f"echo 'NVRM: Xid (PCI:{WITH_AER[:-2]}): 48, pid=1, name=lab' >/dev/kmsg")
    rig.wait(lambda: rig.gpu(WITH_AER).get("healthReason") == "Xid48")
    assert "Cleared: Xid48" in rig.api("DELETE", f"fences/{WITH_AER}?clearFaults=true")["message"]


def test_a_container_that_may_not_open_kmsg_reads_the_log_all_the_same(rig):
    def health(capabilities):
        # Like the DaemonSet's container, it has its capabilities and no device.
        script = (
            f"systemd-run -qP -p DevicePolicy=closed -p CapabilityBoundingSet={capabilities}"
            " -E OS_DEFAULT__STATE_PATH=/tmp/none node-agent discover --format json"
        )
        found = json.loads(rig.output(script))["gpuDevices"]
        return next(each["health"] for each in found if each["pciAddress"] == WITH_AER)

    # The log still has the Xid 48 of the test before, which this state has not seen cleared.
    assert [health("CAP_SYSLOG"), health("")] == ["Unhealthy", "Healthy"]


def test_a_read_that_hangs_leaves_the_other_gpus_reported(rig):
    rig.output("echo 1 >/sys/module/labgpu/parameters/hang")
    try:
        rig.output("systemctl reload node-agent")  # Only a resync reads the card's mdev types.
        rig.wait(lambda: rig.gpu(MDEV_PARENT)["health"] == "Unknown")
        rig.bind(SWITCHED, "vfio-pci")
        rig.wait(lambda: rig.gpu(SWITCHED).get("driver") == "vfio-pci")
        hanging = rig.gpu(MDEV_PARENT)
        assert (hanging["health"], len(hanging["mdevTypes"])) == ("Unknown", 2)
        assert "gives no answer" in rig.cloud.conditions(NAME)["GPUDiscovered"]["message"]
    finally:
        rig.output("echo 0 >/sys/module/labgpu/parameters/hang")
        rig.bind(SWITCHED, None)
    rig.wait(lambda: rig.gpu(MDEV_PARENT)["health"] == "Healthy")


def test_vfio_moves_a_group_and_puts_it_back(rig):
    def drivers():
        return [
            rig.output(f"cd {DEVICES}/{each}; readlink driver | sed 's,.*/,,'; cat driver_override")
            for each in (WITH_AUDIO, AUDIO, SWITCHED)
        ]

    rig.bind(AUDIO, "pci-stub")
    before = drivers()
    rig.output(f"node-agent vfio bind {WITH_AUDIO}")
    assert drivers() == ["vfio-pci\nvfio-pci", "vfio-pci\nvfio-pci", before[2]]
    rig.wait(lambda: rig.gpu(WITH_AUDIO).get("driver") == "vfio-pci")
    rig.output(f"test -c /dev/vfio/{rig.gpu(WITH_AUDIO)['iommuGroup']}")
    rig.output(f"node-agent vfio restore {WITH_AUDIO}")
    assert drivers() == before
    rig.bind(AUDIO, None)

    rig.output(f"node-agent vfio bind {SWITCHED}")
    node = f"/dev/vfio/{rig.wait(lambda: rig.gpu(SWITCHED))['iommuGroup']}"
    rig.output(f"systemd-run -q -u holder -p Type=exec -p StandardInput=file:{node} sleep 600")
    status, said = rig.guest.run(f"node-agent vfio restore {SWITCHED}", check=False)
    assert (status, "the process sleep (pid" in said) == (1, True), said
    rig.output(f"systemctl stop holder; node-agent vfio restore {SWITCHED}")

    rig.output("modprobe nvme; until [ -e /dev/nvme0 ]; do sleep 0.2; done")
    status, said = rig.guest.run(f"node-agent vfio bind {WITH_VFS}", check=False)
    rig.output("test -e /dev/nvme0; rmmod nvme")
    assert (status, "the host's disk controller" in said) == (1, True), said


def test_the_lifecycle_with_real_mdevs_and_a_nested_guest(rig):
    def onboard():
        return {
            (each["name"], each["device"]): each for each in rig.api("POST", "onboard")["checks"]
        }

    for address in (WITH_AUDIO, SWITCHED):
        rig.bind(address, "vfio-pci")
    checks = onboard()
    assert "was created" in checks["mdev_test", MDEV_PARENT]["message"]
    assert "opens, and is viable" in checks["vfio_group", SWITCHED]["message"]
    assert (checks["numa", SWITCHED]["result"], rig.mdevs()) == ("pass", [])

    mdev = str(uuid.uuid4())
    rig.output(f"mdevctl define -a -u {mdev} -p {MDEV_PARENT} -t labgpu-1; mdevctl start -u {mdev}")
    domain = guests.domain("nested", SWITCHED, mdev, kind="qemu").replace(
        "<type ", "<type machine='q35' "
    )
    # The fabric takes this count to show whether a process has a GPU open.
    opened = f"cat {DEVICES}/{SWITCHED}/enable"
    assert rig.output(opened) == "0"
    rig.output(
        "virsh define /dev/stdin; virsh start nested",
        domain.replace("managed='yes'", "managed='no'"),
    )
    rig.wait(lambda: [g for g in rig.picture()["details"]["guests"] if g["running"]])
    assert rig.output(opened) == "1"
    checks = onboard()
    for key in (("mdev_test", MDEV_PARENT), ("vfio_group", SWITCHED)):
        assert "a guest holds the card" in checks[key]["message"]
    for afterwards in ("destroy", "undefine"):
        assert (rig.api("POST", "decommission")["reason"], rig.mdevs()) == (
            "GuestsHoldGpus",
            [mdev],
        )
        rig.output(f"virsh {afterwards} nested")

    assert (rig.output(opened), rig.api("POST", "decommission")["errors"]) == ("0", [])
    assert (rig.mdevs(), rig.output("mdevctl list -d"), rig.cloud.placement.names(NAME)) == (
        [],
        "",
        [],
    )
    rig.wait(lambda: not rig.output("virsh -q nodedev-list --all --cap mdev"))
    for address in (WITH_AUDIO, SWITCHED):
        rig.bind(address, None)
    assert onboard()["traits", MDEV_PARENT]["result"] == "pass"
    status = rig.output(f"cat /proc/{rig.unit('MainPID')}/status")
    print("memory:", re.findall(r"^(?:VmHWM|RssAnon):.*", status, re.MULTILINE))
    assert (rig.unit("NRestarts"), "THP_enabled:\t0" in status) == ("0", True)


def test_it_comes_back_the_same_after_a_restart_a_kill_a_hang_and_a_reboot(rig):
    def comes_back(restarts):
        rig.wait(lambda: int(rig.unit("NRestarts")) == restarts and rig.has_published())
        rig.wait(lambda: rig.picture() == before)

    rig.output(
        f"printf '[vfio]\\nbind = {SWITCHED}\\n' >>/etc/node-agent/node-agent.conf;"
        "ln -s /usr/share/hypervisor-node-agent/drop-ins/vfio.conf"
        " /etc/systemd/system/node-agent.service.d/;"
        "systemctl daemon-reload; systemctl restart node-agent"
    )
    rig.wait(lambda: rig.gpu(SWITCHED).get("driver") == "vfio-pci" and rig.has_published())
    rig.output(f"echo 'NVRM: Xid (PCI:{WITH_AER[:-2]}): 48, pid=1, name=lab' >/dev/kmsg")
    rig.wait(lambda: rig.cloud.fences(NAME).get(WITH_AER, {}).get("effective"))
    before = rig.wait(rig.settled_picture)
    rig.output("systemctl stop 'libvirtd*'")
    rig.wait(lambda: rig.picture() != before)
    rig.output("systemctl start libvirtd")
    comes_back(0)

    writes = rig.cloud.writes()
    rig.output(
        "printf 'WatchdogSec=15\\n' >>/etc/systemd/system/node-agent.service.d/emulated.conf;"
        "systemctl daemon-reload; systemctl kill -s KILL node-agent"
    )
    comes_back(1)
    rig.output("systemctl kill -s STOP node-agent")
    comes_back(2)
    assert "Watchdog timeout" in rig.output("journalctl -u node-agent -o cat")
    assert rig.cloud.writes() == writes

    rig.guest.reboot()
    comes_back(0)


def test_a_layout_outlasts_a_reboot_and_a_guest_starts_on_its_old_mdev(rig):
    def is_applied():
        return rig.cloud.conditions(NAME).get("GPULayoutApplied", {}).get("status") == "True"

    def vfs():
        return rig.output(f"cat {DEVICES}/{WITH_VFS}/sriov_numvfs")

    # The driver of the card with VFs comes late.
    load = f"echo 0 >{DEVICES}/{WITH_VFS}/sriov_drivers_autoprobe; modprobe nvme"
    late = f"[Service]\nExecStart=sh -c 'sleep 40; {load}'\n[Install]\nWantedBy=multi-user.target"
    entries = f"{{address: {WITH_VFS}, vfs: 2}}, {{address: {MDEV_PARENT}, vgpu: LAB-2Q}}"
    mdev = str(uuid.uuid4())
    rig.output("cat >/etc/systemd/system/late.service", late)
    rig.output("cat >/etc/node-agent/layout.yaml", f"{{version: 1, layouts: {{a: [{entries}]}}}}")
    rig.output(
        f"echo {mdev} >{DEVICES}/{MDEV_PARENT}/mdev_supported_types/labgpu-2/create;"
        f"{load}; cp /etc/node-agent/node-agent.conf /root/;"
        "printf '[layout]\\nfile = /etc/node-agent/layout.yaml\\n'"
        " >>/etc/node-agent/node-agent.conf;"
        "cd /usr/share/hypervisor-node-agent; cp node-agent-layout.service /etc/systemd/system/;"
        "ln -s $PWD/drop-ins/layout.conf /etc/systemd/system/node-agent.service.d/;"
        "systemctl enable late node-agent-layout; systemctl restart node-agent"
    )
    rig.wait(is_applied)
    # Whatever their order, the drop-ins only add rights.
    assert rig.cloud.conditions(NAME)["GPUHealthy"]["message"].count("kernel log") == 0
    before = sorted(rig.mdevs())
    assert (vfs(), len(before), mdev in before) == ("2", 2, True)
    domain = guests.domain("tenant", mdev, kind="qemu").replace("<type ", "<type machine='q35' ")
    rig.output("virsh define /dev/stdin; virsh autostart tenant", domain)

    rig.guest.reboot()
    rig.wait(lambda: rig.guest.run("systemctl is-active libvirtd", check=False)[0] == 0)
    journal = rig.output("journalctl -b -u node-agent-layout -o cat")
    assert rig.output("systemctl show node-agent-layout -P Result") == "success", journal
    assert (f"as {mdev}" in journal, "enable VFs" in journal) == (True, True)
    assert (vfs(), sorted(rig.mdevs())) == ("2", before)
    rig.wait(lambda: rig.output("virsh domstate tenant") == "running")
    rig.output(
        "virsh destroy tenant; virsh undefine tenant; cp /root/node-agent.conf /etc/node-agent/;"
        "rm /etc/systemd/system/node-agent.service.d/layout.conf; systemctl daemon-reload"
    )


def test_real_resets_in_the_confined_unit_and_a_real_remove_and_rescan(rig):
    def history(address, kind):
        found = rig.api("GET", f"history?address={address}")["events"]
        return [each for each in found if each["kind"] == kind]

    def is_reserved():
        (inventory,) = rig.cloud.placement.inventories(f"{NAME}_{SWITCHED}").values()
        return inventory["reserved"] == 1

    card = f"{DEVICES}/{SWITCHED}"
    rig.output(
        "printf '[cleaning]\\nenabled = true\\ncommand = echo checked\\n'"
        " >>/etc/node-agent/node-agent.conf;"
        "systemctl stop node-agent; node-agent unfence all --force || true;"
        "systemctl start node-agent"
    )
    # So far it has only lifecycle.conf and vfio.conf.
    audit = json.loads(rig.guest.run("node-agent doctor --format json", check=False)[1])
    findings = {found["code"]: found["message"] for found in audit["findings"]}
    assert findings["SERVICE_NOT_PERMITTED"].endswith("but the service lacks CAP_SYS_ADMIN.")
    rig.output(
        "ln -s /usr/share/hypervisor-node-agent/drop-ins/cleaning.conf"
        " /etc/systemd/system/node-agent.service.d/;"
        "systemctl daemon-reload; systemctl restart node-agent"
    )
    rig.wait(lambda: rig.has_published() and rig.gpu(SWITCHED).get("driver") == "vfio-pci")
    methods = rig.output(f"cat {card}/reset_method")
    domain = guests.domain("tenant", SWITCHED, kind="qemu").replace(
        "<type ", "<type machine='q35' "
    )
    rig.output("virsh define /dev/stdin; virsh start tenant", domain.replace("'yes'", "'no'"))
    rig.wait(is_reserved)
    assert (
        "held by the guest tenant" in rig.guest.run(f"node-agent reset {SWITCHED}", check=False)[1]
    )
    rig.output("virsh destroy tenant; virsh undefine tenant")
    (cleaned,) = rig.wait(lambda: history(SWITCHED, "cleaning"))
    assert "reset by bus, and has passed" in cleaned["message"], cleaned
    assert cleaned["lines"][-1].startswith(f"checked {SWITCHED} ")
    rig.wait(lambda: not is_reserved())
    assert rig.output(f"cat {card}/reset_method") == methods

    # This card has a ROM. QEMU 7.2 aborts when a second bochs-display comes to this port.
    with_rom = {"driver": "secondary-vga", "romfile": "vgabios-stdvga.bin"}
    rig.guest.monitor("device_add", id="with-rom", bus="port4", **with_rom)
    rig.wait(lambda: rig.gpu(HOT_PLUGGED) and history(HOT_PLUGGED, "cleaning"))
    done = rig.wait(
        lambda: (
            (r := rig.guest.run(f"node-agent clean {HOT_PLUGGED}", check=False))[0] == 0 and r[1]
        )
    )
    assert re.search(r"rom +PASS", done), done

    # A card that has been removed from the bus comes back by a rescan, as a new device.
    rig.bind(WITH_AUDIO, "vfio-pci")
    inode = f"stat -c %i {DEVICES}/{WITH_AUDIO}/"
    before = rig.output(inode)
    assert json.loads(rig.output(f"node-agent reset {WITH_AUDIO} --format json"))["passed"]
    rig.output(f"echo 1 >{DEVICES}/{WITH_AUDIO}/remove")
    rig.wait(lambda: rig.gpu(WITH_AUDIO).get("healthReason") == "DeviceGone")
    result = json.loads(rig.output(f"node-agent reset {WITH_AUDIO} --format json"))
    assert (result["method"], rig.output(inode) != before) == ("remove and rescan", True)
    rig.wait(lambda: rig.gpu(WITH_AUDIO).get("driver") == "vfio-pci")
    rig.wait(lambda: WITH_AUDIO not in rig.cloud.fences(NAME))

    rig.output(f"echo 'NVRM: Xid (PCI:{SWITCHED[:-2]}): 119, pid=1, name=lab' >/dev/kmsg")
    assert "has passed" in rig.wait(lambda: history(SWITCHED, "reset"))[-1]["message"]
    rig.wait(lambda: not is_reserved())


def test_cleaning_and_repair_work_under_lockdown(rig):
    def cleanings():
        found = rig.api("GET", f"history?address={SWITCHED}")["events"]
        return [event for event in found if event["kind"] == "cleaning"]

    # One card decodes memory, and the other would have to be told to.
    rig.output(f"setpci -s {SWITCHED} COMMAND=2:2; setpci -s {HOT_PLUGGED} COMMAND=0:2")
    rig.output("echo integrity >/sys/kernel/security/lockdown")
    write = f"dd of={DEVICES}/{SWITCHED}/config bs=1 seek=60 count=1 conv=notrunc </dev/zero"
    assert "Operation not permitted" in rig.guest.run(write, check=False)[1]

    earlier = len(cleanings())
    rig.output("virsh define /dev/stdin", guests.domain("tenant", SWITCHED, kind="qemu"))
    rig.wait(lambda: rig.picture()["details"]["guests"])
    rig.output("virsh undefine tenant")
    (cleaned,) = rig.wait(lambda: cleanings()[earlier:])
    assert "reset by bus, and has passed" in cleaned["message"], cleaned
    rig.wait(lambda: SWITCHED not in rig.cloud.fences(NAME))

    for command in ("clean", "reset"):
        result = json.loads(rig.output(f"node-agent {command} {HOT_PLUGGED} --format json"))
        print(command, result["checks"])
        assert result["passed"]
    findings = {found["code"]: found for found in rig.api("GET", "findings")["findings"]}
    assert "memory_cleared" in findings["CLEANING_CHECKS_SKIPPED"]["message"]


def test_a_device_plugin_answers_from_the_confined_unit_before_any_kubelet_has_run(rig):
    rig.output(
        "printf '[kubelet]\\nplugins = vfio\\n' >>/etc/node-agent/node-agent.conf;"
        "test ! -e /var/lib/kubelet;"
        "ln -s /usr/share/hypervisor-node-agent/drop-ins/kubelet.conf"
        " /etc/systemd/system/node-agent.service.d/;"
        "systemctl daemon-reload; systemctl restart node-agent"
    )
    socket = rig.wait(
        lambda: rig.output("find /var/lib/kubelet/device-plugins -type s | head -n 1")
    )
    options = rig.output(
        f"head -c 5 /dev/zero | curl -sS --http2-prior-knowledge --unix-socket {socket}"
        " -H 'content-type: application/grpc' -H 'te: trailers' --data-binary @-"
        " http://agent/v1beta1.DevicePlugin/GetDevicePluginOptions | od -An -tx1"
    )
    # A gRPC frame of two bytes: get_preferred_allocation_available is true.
    assert options.split() == ["00", "00", "00", "00", "02", "10", "01"]
    print("memory with a plugin:", rig.unit("MemoryPeak"))
    assert rig.unit("NRestarts") == "0"
