"""Failures that show only in the kernel log, on a sleeping card, or on a port above the GPU."""

import pytest

from lab import faults, hosts

A2, ONE, TWO = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"
CARD, NEIGHBOUR, SWITCH = "0000:33:00.0", "0000:34:00.0", "0000:05:00.0"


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
        ("NVRM: GPU @: RmInitAdapter succeeded!", None),
        ("amdgpu @: amdgpu: 0 uncorrectable hardware errors detected in umc block", None),
        ("amdgpu @: amdgpu: 3 correctable hardware errors detected in umc block", None),
        ("amdgpu @: amdgpu: GPU reset begin!", None),
        ("vfio-pci @: not ready 1023ms after FLR; waiting", None),
        ("x[7]: segfault in NVRM: GPU @: RmInitAdapter failed!", None),
    ],
)
def test_a_drivers_last_words(mixed, scan, line, reason):
    faults.log(mixed, line.replace("@", ONE))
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
