"""Verdicts and fences over time, from sysfs and the kernel log."""

import json

import pytest

from lab import faults, hosts, paths
from node_agent.model.errors import Refused
from node_agent.model.pci import PciAddress
from node_agent.policy.health import annotation

A2, ONE, TWO, SPARE = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0", "0000:e3:00.0"
PORT = "0000:e2:01.0"


@pytest.fixture
def behind_port(mixed, scan):
    port = mixed.add(PORT, "8086:347a", "060400", driver="pcieport", aer_rootport_total_err_fatal=0)
    mixed.add(SPARE, "10de:2331", driver="vfio-pci", under=port, current_link_width=16)
    for address in (PORT, SPARE):
        faults.count_errors(mixed, address, correctable=7, fatal=1)
    assert scan().faults == {}


@pytest.mark.parametrize(
    ("leave", "back", "reason"),
    [
        (faults.fall_off_bus, faults.answer_again, "OffBus"),
        (lambda host, address: host.remove(address), hosts.add_a100, "DeviceGone"),
    ],
)
def test_grace_then_fence_then_hold_down(mixed, scan, leave, back, reason):
    leave(mixed, ONE)
    assert (scan().faults, scan.fenced) == ({ONE: "Unknown NotAnswering"}, set())
    assert list(scan.health.timers.values()) == [scan.now + 10]
    back(mixed, ONE)
    assert (scan(9).faults, scan(60).fenced) == ({}, set())

    leave(mixed, ONE)
    assert (scan()(10).faults, scan.fenced) == ({ONE: f"Unhealthy {reason}"}, {ONE})
    back(mixed, ONE)
    assert (scan(1000).faults, scan(299).fenced, scan(1).fenced) == ({}, {ONE}, set())


def test_a_flapping_gpu_waits_longer_each_time_until_a_quiet_day(mixed, scan):
    def seconds_held():
        faults.fall_off_bus(mixed, ONE)
        scan()(10)
        faults.answer_again(mixed, ONE)
        wait = min(scan().health.timers.values()) - scan.now
        assert (scan(wait - 1).fenced, scan(1).fenced) == ({ONE}, set())
        return wait

    assert [seconds_held() for _ in range(11)] == [*(300 * 2**n for n in range(9)), 86400, 86400]
    scan(86400)
    assert seconds_held() == 300


def test_a_dropout_during_the_hold_down_starts_it_again(mixed, scan):
    faults.fall_off_bus(mixed, ONE)
    scan()(10)
    for step in (faults.answer_again, faults.fall_off_bus, faults.answer_again):
        step(mixed, ONE)
        scan(200 if step is faults.fall_off_bus else 1)
    assert (scan(299).fenced, scan(1).fenced) == ({ONE}, set())


def test_a_dead_card_that_is_powered_down_has_not_recovered(mixed, scan):
    faults.fall_off_bus(mixed, ONE)
    scan()(10)
    mixed.write(ONE, power_state="D3cold")
    assert scan()(9000).fenced == {ONE}
    mixed.write(ONE, power_state="D3hot")
    assert scan()(9000).fenced == {ONE}
    faults.answer_again(mixed, ONE)
    assert scan()(300).fenced == set()


def test_d3cold_on_an_active_card_does_not_hide_its_death(mixed, scan):
    faults.fall_off_bus(mixed, ONE)
    mixed.write(ONE, power_state="D3cold")
    mixed.write(mixed.path(ONE) / "power", runtime_status="active")
    assert scan()(10).fenced == {ONE}


def test_a_driver_rebind_is_no_fault(mixed, scan):
    mixed.remove_vfs(A2)
    mixed.bind(A2, None)
    assert (scan()(600).faults, scan.fenced) == ({}, set())


@pytest.mark.parametrize("where", [SPARE, PORT])
def test_only_new_pcie_errors_count(mixed, scan, behind_port, where):
    faults.count_errors(mixed, where, correctable=8, fatal=1)
    assert (scan().faults, scan.fenced) == ({SPARE: "Degraded PcieErrors"}, set())
    faults.count_errors(mixed, where, correctable=8, fatal=2)
    assert (scan().faults, scan.fenced) == ({SPARE: "Unhealthy FatalPcieError"}, {SPARE})
    assert (scan(299).fenced, scan(1).fenced, scan.faults) == ({SPARE}, set(), {})


def test_a_fatal_error_that_only_the_root_port_counts(mixed, scan, behind_port):
    mixed.write(PORT, aer_rootport_total_err_fatal=1)
    assert scan().fenced == {SPARE}


def test_a_counter_that_is_garbled_for_a_moment_has_not_risen(mixed, scan, behind_port):
    mixed.write(SPARE, aer_dev_fatal="\x00?")
    scan()
    faults.count_errors(mixed, SPARE, correctable=7, fatal=1)
    assert scan().faults == {}


def test_a_link_is_judged_by_its_own_past_and_never_by_its_speed(mixed, scan, behind_port):
    mixed.write(ONE, current_link_width=8, max_link_width=16, current_link_speed="2.5 GT/s PCIe")
    mixed.write(SPARE, current_link_width=4)
    faults.boot(mixed)
    assert (scan().faults, scan.fenced) == ({SPARE: "Degraded LinkNarrowed"}, set())
    assert scan.clear_faults(SPARE)().faults == {}


@pytest.mark.parametrize(
    ("xid", "text", "health"),
    [
        *((xid, "pid=1, name=app", None) for xid in (13, 31, 43, 45, 63, 68, 94)),
        *((xid, "pid='<unknown>', name=<unknown>", "Unhealthy") for xid in (48, 64, 74, 79, 95)),
        *((xid, "", "Degraded") for xid in (78, 142, 999)),
        (149, "NETIR_LINK_EVT  Fatal   XC0 i0 Link 14", "Unhealthy"),
        (145, "RLW_CTRL Nonfatal XC0 i0 Link 00", "Degraded"),
        (13, f"pid=1, name=NVRM: Xid (PCI:{ONE[:-2]}): 79, x", None),
    ],
)
def test_xids_are_classed(mixed, scan, xid, text, health):
    faults.log_xid(mixed, A2, xid, text)
    assert scan().faults == ({A2: f"{health} Xid{xid}"} if health else {})
    assert scan.fenced == ({A2} if health == "Unhealthy" else set())


@pytest.mark.parametrize(
    "line",
    [
        "[ 9214.812345] NVRM: Xid (PCI:0000:17:00): 79, GPU has fallen off the bus.\r",
        "[Fri Dec 25 03:00:00 2026] NVRM: Xid (0000:17:00): 79, GPU has fallen off the bus.",
        "Dec 25 03:00:00 hv1 kernel: NVRM: Xid (PCI:0000:17:00 GPU-I:05): 79, pid=1",
        "3,9,1,-,caller=T1;NVRM: Xid (PCI:0000:17:01.3): 79, on a VF\n SUBSYSTEM=pci",
        "3,9,1,-;nvidia 0000:17:00.0: AER: PCIe Bus Error: severity=Uncorrected (Fatal), type=x",
        "6,9,1,-;pcieport 0000:16:02.0: AER: Uncorrectable (Fatal) error message received from "
        "0000:17:00.0",
    ],
)
def test_the_forms_of_a_log_line(mixed, scan, line):
    (mixed.root / "dev/kmsg").write_bytes(b"\xff\xfe junk\n" + line.encode() + b"\n")
    assert scan().fenced == {A2}


def test_options_reclass_an_xid(mixed, scan):
    scan.configure(ignored_xids=79, unhealthy_xids=31)
    faults.log_xid(mixed, ONE, 79)
    faults.log_xid(mixed, A2, 31)
    assert scan().faults == {A2: "Unhealthy Xid31"}


@pytest.mark.parametrize(
    "reset",
    [
        faults.boot,
        lambda host: faults.log(host, "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.1"),
        lambda host: host.bind(A2, "vfio-pci"),
        lambda host: faults.log_xid(
            host, A2, 154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"
        ),
    ],
)
def test_a_reset_cures_a_hang_but_not_a_double_bit_error(mixed, scan, reset):
    faults.log_xid(mixed, A2, 119)
    faults.log_xid(mixed, ONE, 48)
    assert scan()(9000).fenced == {A2, ONE}
    reset(mixed)
    assert (scan().faults, scan(300).fenced) == ({ONE: "Unhealthy Xid48"}, {ONE})
    assert scan.clear_faults(ONE)().fenced == set()
    faults.log_xid(mixed, ONE, 48)
    assert scan().fenced == {ONE}


def test_only_the_sites_own_rules_are_limited(mixed, scan):
    scan.configure(unhealthy_xids=31)
    faults.log_xid(mixed, TWO, 31)
    scan()
    faults.log_xid(mixed, A2, 31)
    faults.log_xid(mixed, ONE, 31)
    assert scan().fenced == {TWO}
    assert "max_fenced" in scan.health.gpus[PciAddress.parse(A2)].fence.withheld
    mixed.remove(ONE)
    assert scan()(10).fenced == {ONE, TWO}
    assert scan.clear_faults(TWO).fenced == {ONE, A2}
    with pytest.raises(Refused, match="forget"):
        scan.clear_faults(ONE)


def test_every_card_that_its_driver_calls_broken_is_fenced(mixed, scan):
    scan.configure(max_fenced=0)
    for address in (A2, ONE, TWO):
        faults.log_xid(mixed, address, 48)
    assert scan().fenced == {A2, ONE, TWO}


def test_report_only_fences_nothing_but_what_a_person_asks_for(mixed, scan):
    scan.configure(fencing="report", grace=0)
    mixed.remove(ONE)
    scan(annotation=annotation.parse(json.dumps({TWO: "fan"})))
    assert (scan.faults, scan.fenced) == ({ONE: "Unhealthy DeviceGone"}, {TWO})


def test_a_vanished_gpu_outlasts_reboots_and_a_later_card_of_its_model(mixed, scan):
    mixed.remove(ONE)
    scan()(10)
    faults.boot(mixed)
    hosts.add_a100(mixed, SPARE)
    assert scan(600).faults == {ONE: "Unhealthy DeviceGone"}


@pytest.mark.parametrize("serial", [None, 0x48B02D0000000001])
def test_a_card_that_moved_takes_its_faults_along(mixed, scan, serial):
    if serial:
        faults.give_serial(mixed, ONE, serial)
    faults.log_xid(mixed, ONE, 48)
    scan()
    mixed.remove(ONE)
    if serial:
        scan()(9000)
    faults.boot(mixed)
    hosts.add_a100(mixed, SPARE)
    if serial:
        faults.give_serial(mixed, SPARE, serial)
    assert (scan(60).faults, scan.fenced) == ({SPARE: "Unhealthy Xid48"}, {SPARE})
    assert scan.store.read().history.vacated == {PciAddress.parse(ONE)}


@pytest.mark.parametrize("ids", ["10de:20f1", "10de:2331"])
def test_a_replacement_inherits_nothing(mixed, scan, ids):
    faults.give_serial(mixed, ONE, 1)
    faults.log_xid(mixed, ONE, 48)
    scan()
    mixed.remove(ONE)
    scan()(10)
    mixed.add(ONE, ids, driver="vfio-pci")
    faults.give_serial(mixed, ONE, 2)
    assert (scan().faults, scan.fenced) == ({}, set())


def test_buses_that_are_renumbered_around_a_dead_card(mixed, scan):
    faults.give_serial(mixed, ONE, 1)
    faults.give_serial(mixed, TWO, 2)
    scan()
    mixed.remove(TWO)
    faults.give_serial(mixed, ONE, 2)
    faults.boot(mixed)
    assert scan()(10).faults == {TWO: "Unhealthy DeviceGone"}
    assert scan.store.read().history.card(PciAddress.parse(TWO)).serial.endswith("1")


@pytest.mark.parametrize("source", ["fault", "annotation"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("18:01", "18:02", "18:03"), ("18:01", "18:02", "18:03")),
        (("10:01", "11:01", "12:01"), ("11:01", "12:01", "13:01")),
    ],
    ids=["the buses", "the root buses too"],
)
def test_a_fence_follows_its_card_when_a_reboot_shifts(mixed, scan, before, after, source):
    def plug(ports, buses):
        for port, bus in zip(ports, buses, strict=True):
            under = hosts.add_ports(mixed, port)
            mixed.add(f"0000:{bus}:00.0", "10de:2331", driver="vfio-pci", under=under)

    plug(before, ("19", "1a", "1b"))
    wish = annotation.parse('{"1a:00.0": "fan"}' if source == "annotation" else "")
    if source == "fault":
        faults.log_xid(mixed, "0000:1a:00.0", 48)
    assert scan(annotation=wish).fenced == {"0000:1a:00.0"}
    for each in ("19:00", "1a:00", "1b:00", *before):
        mixed.remove(f"0000:{each}.0")
    plug(after, ("1a", "1b", "1c"))
    faults.boot(mixed)
    assert scan(60, wish)(600, wish).fenced == {"0000:1b:00.0"}
    if source == "annotation":
        assert "is now 0000:1b:00.0" in scan.health.notes[0]
        both = annotation.parse('{"1a:00.0": "fan", "19:00.0": "fan", "1c:00.0": "fan"}')
        assert scan(annotation=both).fenced == {"0000:1b:00.0", "0000:1c:00.0"}
        assert scan(annotation=annotation.parse("")).fenced == set()


def test_correcting_the_annotation_after_a_shift_lifts_nothing(mixed, scan):
    def plug(*buses):
        for port, bus in zip(("18:01", "18:02"), buses, strict=True):
            mixed.add(f"0000:{bus}:00.0", "10de:2331", under=hosts.add_ports(mixed, port))

    plug("19", "1a")
    scan(annotation=annotation.parse('{"19:00.0": "fan", "1a:00.0": "fan"}'))
    mixed.remove("0000:19:00.0"), mixed.remove("0000:1a:00.0")
    plug("1a", "1b")
    corrected = annotation.parse('{"1a:00.0": "fan", "1b:00.0": "fan"}')
    assert scan(annotation=corrected).fenced == {"0000:1a:00.0", "0000:1b:00.0"}


def test_a_gpu_that_a_state_of_format_1_knew_is_missed(mixed, scan, tmp_path):
    old = json.loads((paths.TEST_DATA / "state-v1.json").read_text())
    (tmp_path / "state/state.json").write_text(json.dumps(old | {"sysroot": str(mixed.root)}))
    mixed.remove(A2)
    assert scan()(10).faults == {A2: "Unhealthy DeviceGone"}


def test_a_clock_that_jumps_back_holds_nothing_up(mixed, scan):
    mixed.remove(ONE)
    assert scan()(-86400)(10).fenced == {ONE}


def test_a_quiet_host_and_its_tenants_errors_leave_the_state_alone(mixed, scan, tmp_path):
    before = (tmp_path / "state/state.json").stat().st_mtime_ns
    faults.log_xid(mixed, A2, 13)
    scan(600)
    assert (tmp_path / "state/state.json").stat().st_mtime_ns == before


@pytest.mark.parametrize("wrong", ["{", "[]", '{"ca:00": "x"}', "[" * 100_000])
def test_a_wrong_annotation_lifts_no_fence(scan, wrong):
    scan(annotation=annotation.parse('{"B1:00.0": "fan", "0000:17:00.5": null, "0:0": 1}'))
    assert scan.fenced == {ONE, A2}
    assert scan(annotation=annotation.parse(wrong)).fenced == {ONE, A2}
    assert "lifts no fence" in scan.health.notes[0]
    assert scan(annotation=annotation.parse("")).fenced == set()


def test_a_scan_that_another_has_overtaken_is_made_again(mixed, scan):
    read, overtaken = scan.read, []

    def slowly():
        host = read()
        if not overtaken:
            faults.fall_off_bus(mixed, A2)
            faults.log_xid(mixed, A2, 79)
            overtaken.append(scan()(10).faults)
        return host

    scan(read=slowly)
    assert [each.reason for each in scan.store.read().history.cards[0].faults] == [
        "OffBus",
        "Xid79",
    ]
