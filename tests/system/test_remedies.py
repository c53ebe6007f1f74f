"""Each remedy for nova.conf, followed to the letter, ends its finding and leaves Nova running."""

import json

import pytest

from lab import hosts
from lab.agent import Agent

T4, A100, FLEX, L40S = "0000:3b:00.0", "0000:b1:00.0", "0000:41:00.0", "0000:5e:00.0"
ON, OFF = "[pci]\nreport_in_placement = true\n", "[pci]\nreport_in_placement = false\n"
IDS = {"vendor_id": "10de", "product_id": "20f1"}
TYPES = "[devices]\nenabled_mdev_types = nvidia-232\n"


def spec(address, **tags):
    return f"device_spec = {json.dumps({'address': address, **tags})}\n"


def alias(**tags):
    return f"alias = {json.dumps({'name': 'gpu', **tags})}\n"


NIC = 'device_spec = {"devname": "eth2", "physical_network": "net"}\n'
VFS = spec("0000:41:00.4") + spec("0000:41:00.5")
BY_CLASS = spec(A100, resource_class="big") + alias(resource_class="big")

# The finding, words of its remedy, and the file before and after doing what they say.
CASES = [
    ("PASSTHROUGH_NOT_IN_PLACEMENT", "Set report_in", OFF + spec(A100), ON + spec(A100)),
    (
        *("PASSTHROUGH_NOT_IN_PLACEMENT", "Replace each devname", OFF + spec(A100) + NIC),
        ON + spec(A100) + spec("0000:02:00.0", physical_network="net"),
    ),
    ("PASSTHROUGH_NOT_IN_PLACEMENT", "VFs' own addresses", OFF + spec(FLEX), ON + VFS),
    ("PF_AND_VFS_MATCHED", "VFs' own addresses", ON + spec(FLEX), ON + VFS),
    (
        "VFS_MIXED",
        "the same resource_class",
        ON + spec("41:00.4", traits="a") + spec("41:00.5"),
        ON + VFS,
    ),
    (
        "ONE_TIME_USE_ON_VF",
        "Remove the tag",
        ON + spec("41:00.4", one_time_use="no"),
        ON + spec("41:00.4"),
    ),
    (
        "DEVICE_SPEC_INVALID",
        "as in device_spec",
        ON + "device_spec = {'a': 1}",
        ON + spec(A100, **IDS),
    ),
    (
        *("ALIAS_INVALID", "pci_in_placement = true", ON + BY_CLASS),
        ON + BY_CLASS + "[filter_scheduler]\npci_in_placement = true",
    ),
    (
        *("ALIAS_REPEATED", "keep one alias"),
        ON + spec(A100) + 2 * alias(**IDS, device_type="type-PCI"),
        ON + spec(A100, resource_class="big") + alias(**IDS, resource_class="big"),
    ),
    (
        *("ALIAS_NOT_LIVE_MIGRATABLE", 'Add "live_migratable"'),
        ON + spec(A100, live_migratable="yes") + alias(**IDS),
        ON + spec(A100, live_migratable="yes") + alias(**IDS, live_migratable="yes"),
    ),
    (
        "DEVICE_ON_WRONG_DRIVER",
        'Add "managed"',
        ON + spec("5e:00.4"),
        ON + spec("5e:00.4", managed="no"),
    ),
    (
        "UNMANAGED_DEVICE_NOT_BOUND",
        "remove the managed",
        ON + spec(T4, managed="no"),
        ON + spec(T4),
    ),
    (
        "NOVA_OPTION_MISSPELT",
        "Write enabled_mdev",
        "[devices]\nmdev_enabled_types = nvidia-232",
        TYPES,
    ),
    ("MAX_INSTANCES_TOO_LOW", "Remove max_", TYPES + "[mdev_nvidia-232]\nmax_instances = 2", TYPES),
    (
        *("MDEV_ADDRESS_UNKNOWN", f"Write {T4}"),
        *(TYPES + f"[mdev_nvidia-232]\ndevice_addresses = {each}" for each in (T4.upper(), T4)),
    ),
    (
        *("NOVA_OPTION_IGNORED", "Rename the section"),
        *(TYPES + f"[{each}_nvidia-232]\nmax_instances = 4" for each in ("vgpu", "mdev")),
    ),
    ("NOVA_CONFIG_SYNTAX", "Write true or false", ON.replace("true", "sure"), ON),
]


@pytest.mark.parametrize(("code", "words", "before", "after"), CASES, ids=[c[0] for c in CASES])
def test_a_remedy_leaves_a_file_that_nova_loads(
    nova, host, name, tmp_path, code, words, before, after
):
    hosts.add_t4(host, T4)
    hosts.add_a100(host, A100)
    host.add(FLEX, "8086:56c0", "038000", driver="i915")
    host.add_vfs(FLEX, 2)
    host.add_vendor_vfio(hosts.add_l40s(host, L40S, 1)[0], {}, current=1150)
    agent, path = Agent(tmp_path / "agent", name, host.root, None, None), tmp_path / "nova.conf"
    agent.configure(nova={"config_files": path, "version": "2026.2"})
    path.write_text(before)
    assert words in next(each["remedy"] for each in agent.findings() if each["code"] == code)

    path.write_text(after)
    assert [each for each in agent.findings() if each["severity"] != "info"] == []
    assert (nova.start_compute(name, host, [path]), nova.control("logged_errors")) == (None, [])
