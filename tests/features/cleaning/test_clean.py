"""`clean` on one host: the method, the checks, the site's command, and the refusals."""

import threading
from pathlib import Path

import pytest

from lab import faults, guests, hosts
from lab.resets import BOOTED, CLEARED

GPU, THIRD = "0000:b1:00.0", "0000:41:00.0"


def test_the_strongest_method_is_used_alone_and_what_cannot_be_checked_is_skipped(site):
    assert "bus" in site.json("clean", GPU, "--dry-run")["changes"][0]["detail"]
    assert (site.resets.done, site.agent.state_path.exists()) == ([], False)
    assert site.checks("clean", GPU) == {
        **dict.fromkeys(("reset", "ids", "config_space", "link_width", "aer"), "pass"),
        **dict.fromkeys(("rom", "booted", "memory_cleared", "settings", "command"), "skip"),
    }
    assert site.resets.done == [(GPU, "bus")]
    assert (site.host.path(GPU) / "reset_method").read_text() == "flr bus\n"
    assert site.fence() is None
    said = site.run("clean", GPU).out
    assert ("was reset by bus" in said, "wipe" in said) == (True, False)


@pytest.mark.parametrize(
    ("beside", "bridge_resets", "method"),
    [
        (("0000:41:00.1", "040300", "snd_hda_intel"), True, "bridge"),
        (("0000:41:00.1", "040300", "vfio-pci"), False, "flr"),
        (("0000:41:01.0", "020000", "mlx5_core"), True, "flr"),
        (("0000:41:00.1", "020000", "mlx5_core"), True, "flr"),
        (("0000:41:01.0", "020000", None), True, "bus"),
    ],
)
def test_a_reset_touches_nothing_else(site, beside, bridge_resets, method):
    host, (address, kind, driver) = site.host, beside
    port = hosts.add_ports(host, "40:01")
    host.add(THIRD, "10de:20f1", driver="vfio-pci", under=port)
    host.add(address, "10de:1aef", kind, driver=driver, under=port)
    host.write(host.root / "sys/bus/pci/drivers/snd_hda_intel", unbind="")
    site.resets.equip(THIRD)
    if bridge_resets:
        site.resets.equip_bridge(port)
    during = []
    site.resets.on_reset = lambda *_: during.append((host.path(address) / "driver").exists())
    site.json("clean", THIRD)
    assert site.resets.done == [(THIRD, method)]
    assert during == [driver not in (None, "snd_hda_intel")]
    assert driver is None or (host.path(address) / "driver").resolve().name == driver


def patch_config(host, offset, data):
    with (host.path(GPU) / "config").open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize(
    ("check", "spoil"),
    [
        ("ids", lambda r: faults.fall_off_bus(r.host, GPU)),
        ("ids", lambda r: patch_config(r.host, 0, b"\x01\x00\xff\xff")),
        ("ids", lambda r: patch_config(r.host, 2, b"\xb5\x20")),
        ("config_space", lambda r: patch_config(r.host, 0x2C, b"\x01")),
        ("config_space", lambda r: patch_config(r.host, 0x10, bytes(4))),
        ("link_width", lambda r: r.host.write(GPU, current_link_width=8)),
        ("aer", lambda r: faults.count_errors(r.host, GPU, nonfatal=1)),
        ("rom", lambda r: (r.host.path(GPU) / "rom").write_bytes(b"\x55\xaaevil")),
        ("rom", lambda r: (r.host.path(GPU) / "rom").write_bytes(b"")),
        ("rom", lambda r: (r.host.path(GPU) / "rom").unlink()),
        ("rom", lambda r: [act(r.host.path(GPU) / "rom") for act in (Path.unlink, Path.mkdir)]),
        ("booted", lambda r: r.set_register(GPU, 0, 0xBADF0200)),
        ("memory_cleared", lambda r: r.set_register(GPU, CLEARED, 0)),
    ],
)
@pytest.mark.slow
def test_a_card_that_fails_a_check_stays_fenced_with_the_reason(site, check, spoil):
    (site.host.path(GPU) / "rom").write_bytes(b"\x55\xaagood")
    patch_config(site.host, 0x10, b"\0\0\0\xfb")
    site.resets.set_register(GPU, BOOTED, 0x3FF)
    site.resets.set_register(GPU, CLEARED, 1)
    first = site.checks("clean", GPU)
    assert (first["booted"], first["memory_cleared"], first["rom"]) == ("pass", "pass", "skip")
    site.command(f"touch {site.host.root}/ran")
    site.resets.on_reset = lambda *_: spoil(site.resets)
    found = site.checks("clean", GPU, status=1)
    assert [name for name, result in found.items() if result == "fail"] == [check]
    assert f"Its cleaning has failed: {check}" in site.fence()["reason"]
    assert (check in site.findings()["CLEANING_FAILED"], (site.host.root / "ran").exists()) == (
        True,
        False,
    )


@pytest.mark.slow
def test_a_new_rom_passes_only_once_it_is_accepted(site):
    rom = site.host.path(GPU) / "rom"
    rom.write_bytes(b"old")
    site.json("clean", GPU)
    assert site.checks("clean", GPU)["rom"] == "pass"
    rom.write_bytes(b"new")
    for _ in range(2):
        assert site.checks("clean", GPU, status=1)["rom"] == "fail"
    site.json("clean", GPU, "--accept-rom")
    assert (site.checks("clean", GPU)["rom"], site.fence()) == ("pass", None)


def test_the_sites_command_decides_and_its_output_goes_into_the_history(site):
    site.command(
        'echo "got $1 $2"; head -c 50000000 /dev/zero | tr "\\0" x; echo; echo last; exit 4'
    )
    assert site.checks("clean", GPU, status=1)["command"] == "fail"
    assert site.events("cleaning")[-1]["lines"][-1] == "last"
    assert "status 4" in site.fence()["reason"]
    site.command("echo begun; sleep 60")
    site.agent.configure(cleaning={"timeout": 1})
    site.json("clean", GPU, status=1)
    assert ("timeout" in site.said, site.events("cleaning")[-1]["lines"][-1]) == (True, "begun")
    site.command('printf "got $1 $2 \\033[2J"')
    site.json("clean", GPU)
    assert (site.events("cleaning")[-1]["lines"][-1], site.fence()) == (
        f"got --quick {GPU} ?[2J",
        None,
    )


def test_a_card_on_a_host_driver_is_reset_without_it_and_gets_it_back(site):
    driver = site.host.path(GPU) / "driver"
    site.host.bind(GPU, "nvidia")
    site.command(f"test -e {driver}")
    during = []
    site.resets.on_reset = lambda *_: during.append(driver.exists())
    site.json("clean", GPU)
    assert (during, driver.resolve().name) == ([False], "nvidia")
    assert (site.host.path(GPU) / "driver_override").read_text().strip() == ""


@pytest.mark.parametrize("command", ["clean", "reset"])
@pytest.mark.parametrize("holder", ["running", "shut off", "process", "unknown"])
def test_a_card_that_is_held_is_refused_and_nothing_changes(site, command, holder):
    if holder == "process":
        site.host.write(GPU, enable=1)
    elif holder == "unknown":
        site.agent.configure(libvirt={"uri": None})
    else:
        site.agent.set_guests(guests.domain("tenant", GPU, running=holder == "running"))
    assert site.json(command, GPU, status=1)["passed"] is False
    assert (site.resets.done, site.fence()) == ([], None)


@pytest.mark.parametrize("command", ["clean", "reset"])
@pytest.mark.parametrize(
    ("ids", "methods", "words"),
    [
        ("1002:74a1", "flr bus", "stop answering"),
        ("1002:687f", "bus", "vendor-reset"),
        ("10de:2b85", "flr bus", "hang the host"),
        ("10de:20f1", "", "reset_method is empty"),
    ],
)
def test_an_unsafe_reset_is_refused(site, command, ids, methods, words):
    site.host.add(THIRD, ids, driver="vfio-pci")
    site.resets.equip(THIRD, methods)
    site.json(command, THIRD, status=1)
    assert (words in site.said, site.resets.done) == (True, [])


@pytest.mark.parametrize(
    ("ids", "kind", "methods", "used"),
    [
        ("10de:2342", "030200", "flr bus", "flr"),
        ("10de:2bb5", "030200", "flr bus", "bus"),
        ("1002:687f", "030000", "bus", "device_specific"),
        ("1002:744c", "030000", "pm", None),
    ],
)
def test_a_model_gets_only_the_methods_that_suit_it(site, ids, kind, methods, used):
    site.host.add(THIRD, ids, kind, driver="vfio-pci")
    site.host.write(site.host.root / "sys/module/vendor_reset")
    site.resets.equip(THIRD, methods)
    site.json("clean", THIRD, status=int(not used))
    assert site.resets.methods(THIRD) == [*filter(None, [used])]


def test_a_linked_card_waits_for_its_peers(site):
    for address in (THIRD, "0000:42:00.0"):
        site.host.add(address, "10de:1db5", driver="vfio-pci")
    site.resets.equip(THIRD)
    site.agent.set_guests(guests.domain("tenant", "0000:42:00.0"))
    assert site.json("clean", THIRD, status=1)["errors"][0]["reason"] == "PeersInUse"
    site.agent.set_guests()
    site.json("clean", THIRD)


def test_another_fence_outlasts_the_cleaning(site):
    site.run("fence", GPU, "--reason", "fan")
    faults.log_xid(site.host, GPU, 119)
    site.json("clean", GPU)
    assert site.fence()["sources"] == ["command", "fault"]


def test_a_reset_that_hangs_ends_the_command_and_keeps_others_off_the_card(site):
    site.host.bind(GPU, "nvidia")
    site.agent.configure(cleaning={"timeout": 0.5})
    hang = threading.Event()
    site.resets.on_reset = lambda *_: hang.wait(20)
    assert site.checks("clean", GPU, status=1) == {"reset": "fail"}
    assert site.fence()["sources"] == ["cleaning", "reset"]
    assert "A reset of" in site.run("vfio", "bind", GPU).err
    hang.set()
    site.agent.configure(cleaning={"timeout": 5})
    site.json("clean", GPU)
    assert ((site.host.path(GPU) / "driver").resolve().name, site.fence()) == ("nvidia", None)


def test_generate_tags_only_whole_cards(site):
    hosts.add_l40s(site.host, THIRD)
    choice = ("--passthrough", GPU, "--vgpu", f"{THIRD}=1150", "--one-time-use")
    specs = [
        e
        for e in site.json("generate", "nova-conf", *choice)["text"].splitlines()
        if "device_spec =" in e
    ]
    assert ['"one_time_use": true' in each for each in specs] == [False, False, True]
    assert ("so not 0000:41" in site.said, "[cleaning] enabled" in site.said) == (True, True)
    site.agent.configure(nova={"version": "2025.1"})
    assert "needs Nova 2025.2" in site.run("generate", "nova-conf", *choice).err


def test_a_cleaning_that_is_killed_is_in_the_history(site):
    site.command("kill -9 $PPID")
    assert site.agent.command("clean", GPU).returncode == -9
    assert ["cut short" in event["message"] for event in site.events("cleaning")] == [True]
    site.command("true")
    site.json("clean", GPU)
    messages = [event["message"] for event in site.events("cleaning")]
    assert (sum("cut short." in message for message in messages), len(messages)) == (1, 2)
