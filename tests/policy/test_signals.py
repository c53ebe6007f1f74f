"""Failures that show only in the kernel log, on a sleeping card, or on a port above the GPU."""

import re

import pytest

from lab import faults, hosts

A2, ONE, TWO = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"
CARD, NEIGHBOUR, SWITCH = "0000:33:00.0", "0000:34:00.0", "0000:05:00.0"
GIM_SAYS = "gim error libgv: [0:b1:0:0][PF][mi300_reset_trigger_whole_gpu_reset:908] "
BAD_REGION = "NVRM: This PCI I/O region assigned to your NVIDIA device is invalid:"
BANNER = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.1"


@pytest.fixture
def behind_switch(mixed, scan):
    for address, port in ((CARD, "32:00"), (NEIGHBOUR, "32:01")):
        under = hosts.add_ports(mixed, "30:00", "31:00", port)
        mixed.add(address, "10de:2331", driver="vfio-pci", under=under)
    assert scan().faults == {}


@pytest.mark.parametrize(
    "line",
    [
        f"pcieport {{}}: DPC: containment event, status:0x000d, ERR_FATAL received from {CARD}",
        "pcieport {}: DPC: containment event, status:0x1f05 source:0x3300",
        "pcieport {}: DPC: containment event, status:0x0009: unmasked uncorrectable error detected",
        "pcieport {}: DPC: ERR_FATAL detected",
        "dpc {}:pcie010: DPC containment event, status:0x1f09 source:0x0000",
        "pcieport {}: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Data Link Layer",
    ],
)
def test_a_ports_fatal_error_fences_all_that_is_below_it(mixed, scan, behind_switch, line):
    faults.log(mixed, "pcieport 0000:30:00.0: DPC: error containment capabilities: Int Msg #0")
    faults.log(mixed, line.format("0000:32:00.0"))
    assert scan().faults == {CARD: "Unhealthy FatalPcieError"}
    faults.log(mixed, line.format("0000:30:00.0"))
    assert (scan().fenced, scan(600).fenced) == ({CARD, NEIGHBOUR}, set())


def test_a_containment_counts_while_the_card_is_off_the_bus_for_it(mixed, scan, behind_switch):
    mixed.remove(CARD)
    faults.log(mixed, "pcieport 0000:32:00.0: DPC: containment event, status:0x000d source:0x3300")
    scan()
    mixed.add(CARD, "10de:2331", driver="vfio-pci", under=mixed.path("0000:32:00.0"))
    assert scan(2).fenced == {CARD}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("NVRM: GPU @: RmInitAdapter failed! (0x25:0x40:1000)", "DriverGaveUp"),
        ("NVRM: GPU @: rm_init_adapter failed, device minor number 0", "DriverGaveUp"),
        ("NVRM: GPU @: GPU has fallen off the bus.", "DriverGaveUp"),
        ("NVRM: GPU @: GPU does not have the necessary power cables connected.", "DriverGaveUp"),
        (
            r"NVRM: The NVIDIA GPU @\x0aNVRM: (PCI ID: 10de:20f1) has\x0aNVRM: fallen off the bus",
            "DriverGaveUp",
        ),
        ("amdgpu @: amdgpu: Fatal error during GPU init", "DriverGaveUp"),
        ("amdgpu @: amdgpu: device lost from bus!", "DriverGaveUp"),
        ("xe @: [drm] *ERROR* CRITICAL: Xe has declared device @ as wedged.", "DriverGaveUp"),
        (
            "amdgpu @: amdgpu: uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
            "UncorrectableError",
        ),
        ("amdgpu @: 2 uncorrectable hardware errors detected in umc block", "UncorrectableError"),
        (
            "amdgpu @: amdgpu: {3}socket: 0, die: 1, 1 new uncorrectable hardware errors",
            "UncorrectableError",
        ),
        ("amdgpu @: amdgpu: RAS records:300 exceed threshold:256", "TooManyBadPages"),
        ("amdgpu @: amdgpu: GPU reset(2) failed", "ResetFailed"),
        ("amdgpu @: amdgpu: GPU reset end with ret = -110", "ResetFailed"),
        ("vfio-pci @: not ready 65535ms after FLR; giving up", "ResetFailed"),
        ("habanalabs @: Failed to reset! Device is NOT usable", "ResetFailed"),
        (f"{GIM_SAYS}Whole GPU reset failed!", "ResetFailed"),
        (f"{GIM_SAYS}Unable to perform Whole GPU reset because one or more", "ResetFailed"),
        (f"{GIM_SAYS}Device disappeared from bus.", "DriverGaveUp"),
        (f"{GIM_SAYS}socket: 0, aid: 1, hbm: 2, memory training failed.", "DriverGaveUp"),
        (f"{GIM_SAYS}GPU is in RMA state.", "TooManyBadPages"),
        (f"{GIM_SAYS}3 time out of 3 threshold - ECC happens within PF", "TooManyBadPages"),
        (f"{GIM_SAYS}socket: 0, die: 1, 2 new uncorrectable hardware errors", "UncorrectableError"),
        (f"{GIM_SAYS}1 time out of 3 threshold - ECC happens within PF", None),
        (f"{GIM_SAYS}Issuing Whole GPU reset.", None),
        (f"{GIM_SAYS}FLR failed on vf : 2!", None),
        (
            "i915 @: [drm] *ERROR* GT0: Failed to initialize GPU, declaring it wedged!",
            "DriverGaveUp",
        ),
        ("i915 @: Failed to idle engines, declaring wedged!", "DriverGaveUp"),
        ("i915 @: Device initialization failed (-5)", "DriverGaveUp"),
        ("i915 @: [drm] *ERROR* GT0: Failed to reset chip", "ResetFailed"),
        ("xe @: [drm] device wedged, needs recovery", "DriverGaveUp"),
        ("amdgpu @: [drm] device wedged, but recovered through reset", None),
        ("i915 @: Device initialization failed (-517)", None),
        ("i915 @: [drm] GPU HANG: ecode 12:1:0020fffe, in Failed to reset chip [7]", None),
        (rf"{BAD_REGION}\x0aNVRM: BAR1 is 0M @ 0x0 (PCI:{ONE})", "NoAddressSpace"),
        (f"{BAD_REGION}#012NVRM: BAR0 is 0M @ 0x0 (PCI:{ONE})", "NoAddressSpace"),
        (f"NVRM: BAR1 is 0M @ 0x0 (PCI:{ONE})", "NoAddressSpace"),
        ("pci @: BAR 1 [mem size 0x1000000000 64bit pref]: failed to assign", None),
        (r"NVRM: The NVIDIA GPU @\x0aNVRM: (PCI ID: 10de:20f1) is not supported by the", None),
        ("NVRM: GPU @: RmInitAdapter succeeded!", None),
        ("amdgpu @: amdgpu: 0 uncorrectable hardware errors detected in umc block", None),
        ("amdgpu @: amdgpu: 3 correctable hardware errors detected in umc block", None),
        ("amdgpu @: amdgpu: GPU reset begin!", None),
        ("vfio-pci @: not ready 1023ms after FLR; waiting", None),
        ("x[7]: segfault in NVRM: GPU @: RmInitAdapter failed!", None),
    ],
)
def test_a_drivers_last_words(mixed, scan, line, reason):
    faults.log(mixed, re.sub("@(?! 0x)", ONE, line))
    assert scan().faults == ({ONE: f"Unhealthy {reason}"} if reason else {})


def test_no_new_driver_mends_a_failed_reset_and_a_vfs_is_not_the_cards(mixed, scan):
    for function in (ONE, "0000:17:00.4"):
        faults.log(mixed, f"vfio-pci {function}: not ready 65535ms after FLR; giving up")
    scan()
    mixed.bind(ONE, "nvidia")
    faults.log(mixed, "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.1")
    assert scan().faults == {ONE: "Unhealthy ResetFailed"}


def test_a_reset_that_works_ends_one_that_failed(mixed, scan):
    faults.log(mixed, f"amdgpu {ONE}: amdgpu: GPU reset(1) failed")
    assert scan().fenced == {ONE}
    faults.log(mixed, f"amdgpu {ONE}: amdgpu: GPU reset(2) succeeded!")
    assert (scan().faults, scan(300).fenced) == ({}, set())


@pytest.mark.parametrize(
    ("action", "health"),
    [
        *((each, "Unhealthy") for each in ("0x1 (GPU Reset Required)", "0x1 (PF FLR)", "0x6 (?)")),
        *((each, "Unhealthy") for each in ("0x2 (OS Reboot)", "0x4 (Drain and Reset)")),
        *((each, "Degraded") for each in ("0x3 (Drain P2P)", "0x5 (Recover IMEX Domain)")),
    ],
)
def test_xid_154_alone_counts_until_it_is_withdrawn(mixed, scan, action, health):
    faults.log_xid(mixed, A2, 154, f"GPU recovery action changed from 0x0 (None) to {action}")
    assert scan(9000)(9000).faults == {A2: f"{health} Xid154"}
    faults.log_xid(mixed, A2, 154, f"GPU recovery action changed from {action} to 0x0 (None)")
    assert scan().faults == {}


def test_every_xid_follows_the_catalogue(mixed, scan):
    harmless = [8, 11, 13, 25, 31, 32, 39, 41, 60, 68, 72, 80, 94, 96, 105, 126, 135, 139, 151]
    harmless += [
        37,
        38,
        43,
        44,
        63,
        66,
        67,
        92,
        93,
        106,
        107,
        121,
        137,
        141,
        152,
        153,
        157,
        160,
        161,
    ]
    for xid in harmless:
        faults.log_xid(mixed, ONE, xid)
    assert scan().faults == {}
    for xid in (46, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158):
        faults.log_xid(mixed, ONE, xid)
        assert scan().faults == {ONE: f"Unhealthy Xid{xid}"}
        scan.clear_faults(ONE)


def test_a_mild_nvlink_error_does_not_undo_a_fatal_one(mixed, scan):
    faults.log_xid(mixed, ONE, 149, "NETIR_LINK_EVT Fatal XC0 i0 Link 14")
    faults.log_xid(mixed, ONE, 149, "NETIR_LINK_EVT Nonfatal XC0 i0 Link 14")
    assert scan()(9000).fenced == {ONE}


def test_only_an_sxid_that_stops_the_fabric_fences(mixed, scan):
    def log(text):
        faults.log(mixed, f"nvidia-nvswitch0: SXid (PCI:{SWITCH}): {text}")

    log("12028, Non-fatal, Link 32 egress non-posted PRIV error (First)")
    log("20034, Fatal, Link 30 LTSSM Fault Up")
    assert ([each.sxid for each in scan().health.switch_faults], scan.fenced) == ([20034], set())
    log("23001, Fatal, Link 12 ingress DST-VC credit overflow")
    assert scan()(9000).fenced == {A2, ONE, TWO}
    faults.boot(mixed)
    assert (scan().health.switch_faults, scan(300).fenced) == ((), set())


def test_a_card_that_dies_in_d3hot_is_fenced(mixed, scan):
    mixed.write(ONE, power_state="D3hot")
    mixed.write(mixed.path(ONE) / "power", runtime_status="suspended")
    assert scan().faults == {}
    faults.fall_off_bus(mixed, ONE)
    assert scan()(10).faults == {ONE: "Unhealthy OffBus"}


@pytest.fixture
def radeon(mixed, scan):
    """A card with a switch of its own, in a slot on a root port."""
    hosts.add_ports(mixed, "30:00")
    under = hosts.add_ports(mixed, "30:00", "31:00", "32:00", ids="1002:1478")
    mixed.add(CARD, "1002:73a1", "030000", driver="amdgpu", under=under, current_link_width=16)
    for port in ("0000:30:00.0", "0000:31:00.0"):
        faults.count_errors(mixed, port)
        mixed.write(port, current_link_width=16)
    assert scan().faults == {}


@pytest.mark.parametrize("port", ["0000:30:00.0", "0000:31:00.0"])
def test_errors_on_the_slots_link_of_a_card_with_a_switch(mixed, scan, radeon, port):
    faults.count_errors(mixed, port, correctable=1)
    assert scan().faults == {CARD: "Degraded PcieErrors"}
    faults.count_errors(mixed, port, correctable=1, fatal=1)
    assert scan().fenced == {CARD}


def test_the_slots_link_of_a_card_with_a_switch_narrows(mixed, scan, radeon):
    mixed.write("0000:31:00.0", current_link_width=4)
    assert scan().faults == {CARD: "Degraded LinkNarrowed"}


def test_a_boards_switch_is_not_the_cards(mixed, scan, behind_switch):
    faults.count_errors(mixed, "0000:31:00.0")
    scan()
    faults.count_errors(mixed, "0000:31:00.0", correctable=1)
    assert scan().faults == {}


def next_step(scan, address):
    return next(gpu.next_step for card, gpu in scan.health.gpus.items() if str(card) == address)


@pytest.mark.parametrize("driver", [None, "nvidia"])
@pytest.mark.parametrize("later_lines", ["[ 9.000001] NVRM: ", "             NVRM: ", ""])
def test_the_banner_of_the_load_that_gave_up_clears_nothing(mixed, scan, driver, later_lines):
    mixed.add(CARD, "10de:26b5", driver=driver)
    (mixed.root / "dev/kmsg").write_text(
        f"[ 9.000001] NVRM: The NVIDIA GPU {CARD}\n"
        f"{later_lines}(PCI ID: 10de:26b5) installed in this system has\n"
        f"{later_lines}fallen off the bus and is not responding to commands.\n"
        f"[ 9.500000] {BANNER}\n"
    )
    assert scan().faults == {CARD: "Unhealthy DriverGaveUp"}
    with (mixed.root / "dev/kmsg").open("a") as log:
        log.write(f"[ 900.000000] {BANNER}\n")
    assert scan().faults == ({} if driver else {CARD: "Unhealthy DriverGaveUp"})


@pytest.mark.parametrize(
    "line",
    [
        f"vfio-pci {CARD}: Unable to change power state from D3cold to D0, device inaccessible",
        f"vfio-pci {CARD}: can't change power state from D3cold to D0 (config space inaccessible)",
        "pcieport 0000:32:00.0: Unable to change power state from D3hot to D0, device inaccessible",
    ],
)
def test_a_card_that_did_not_wake_is_fenced_until_it_answers(mixed, scan, behind_switch, line):
    faults.log(mixed, line)
    assert scan().faults == {}
    mixed.write(CARD, power_state="D3cold")
    mixed.write(mixed.path(CARD) / "power", runtime_status="suspended")
    faults.log(mixed, line)
    assert (scan().fenced, next_step(scan, CARD).action) == ({CARD}, "reboot")
    mixed.bind(CARD, "nvidia")
    assert scan().faults == {CARD: "Unhealthy Inaccessible"}
    mixed.write(CARD, power_state="D0")
    mixed.write(mixed.path(CARD) / "power", runtime_status="active")
    assert scan().faults == {}


def test_vfio_takes_a_card_without_addresses_and_that_mends_nothing(mixed, scan):
    mixed.add(CARD, "10de:26b5")
    faults.log(mixed, f"NVRM: BAR1 is 0M @ 0x0 (PCI:{CARD})")
    faults.log(mixed, BANNER)
    assert ("Above 4G" in next_step(scan(), CARD).message, scan.fenced) == (True, {CARD})
    mixed.bind(CARD, "vfio-pci")
    assert scan().faults == {CARD: "Unhealthy NoAddressSpace"}
    faults.boot(mixed)
    scan()
    faults.boot(mixed)
    assert scan().faults == {}


@pytest.mark.parametrize("driver", [None, "nvidia"])
def test_an_unbind_that_hangs_fences_the_card_until_it_ends(mixed, scan, driver):
    mixed.add(CARD, "10de:26b5", driver=driver)
    for address in (CARD, ONE):  # The other has reached vfio-pci since.
        faults.log(mixed, f"NVRM: Attempting to remove device {address} with non-zero usage count!")
    assert scan().faults == {CARD: "Unhealthy UnbindStuck"}
    assert "fuser" in next_step(scan, CARD).message
    faults.log(mixed, f"NVRM: Continuing with GPU removal for device {CARD}")
    assert scan().faults == {}


@pytest.mark.parametrize("is_replaced", [True, False])
def test_only_the_card_with_the_same_uuid_keeps_its_fault(mixed, scan, is_replaced):
    faults.boot(mixed)
    hosts.add_nameplate(mixed, A2, "570.1", "94.07", "GPU-aaaaaaaa")
    faults.log_xid(mixed, A2, 48)
    assert scan().fenced == {A2}
    faults.boot(mixed)
    hosts.add_nameplate(mixed, A2, "570.1", "94.07")  # The driver has yet to initialise it.
    assert scan(600).fenced == {A2}
    hosts.add_nameplate(mixed, A2, "570.1", "94.07", "GPU-" + 8 * "ab"[is_replaced])
    assert scan(60).fenced == (set() if is_replaced else {A2})
