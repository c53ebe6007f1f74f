"""Seeded random hosts, and nova.conf files for them, right and wrong."""

import json
import random
from pathlib import Path

from lab import hosts
from lab.sysfs import Sysfs
from node_agent.model.pci import PciAddress

_SPEC_NAMES = (
    *[("pci", "device_spec")] * 3,
    ("PCI", "passthrough_whitelist"),
    ("DEFAULT", "pci_passthrough_whitelist"),
)
_TAGS: dict[str, tuple[object, ...]] = {
    "resource_class": ("gpu", "CUSTOM_A", "my class!", "pgpu"),
    "traits": ("fast", "HW_GPU_API_VULKAN,custom_x", "a, b"),
    "managed": ("no", True, "Yes"),
    "live_migratable": ("yes", False),
    "one_time_use": ("true", "no"),
    "physical_network": ("physnet1",),
}
_WRONG_LINES = (
    ("pci", "device_spec", "{'vendor_id': '10de'}"),
    ("pci", "device_spec", '{"address": "0000:1*:00.0"}'),
    ("pci", "device_spec", '{"address": {"bus": "("}}'),
    ("pci", "device_spec", '{"address": "0000:17:20.0"}'),
    ("pci", "device_spec", '{"vendor_id": "nvidia"}'),
    ("pci", "device_spec", '{"managed": "perhaps"}'),
    ("pci", "alias", '[{"name": "a", "vendor_id": "10de", "product_id": "20f1"}]'),
    ("pci", "alias", '{"name": "a", "vendor_id": "10de"}'),
    ("pci", "alias", '{"name": "a", "vendor_id": "10de", "product_id": "20f1", "address": "*"}'),
    ("pci", "report_in_placement", "maybe"),
)

Line = tuple[str, str, object]


def build_host(rng: random.Random, root: Path) -> Sysfs:
    host = hosts.empty_server(root)
    for bus in rng.sample(("17", "1a", "3b", "b1", "ca"), rng.randint(2, 4)):
        address = f"{rng.choice(('0000', '0000', '0001'))}:{bus}:00.0"
        kind = rng.choice(("a2", "a2", "t4", "a100", "sriov", "amd", "l40s", "audio"))
        if kind == "a2":
            for vf in rng.sample(hosts.add_a2(host, address, vfs=6), rng.randint(0, 2)):
                host.add_mdev(vf, "nvidia-746")
        elif kind == "t4":
            hosts.add_t4(host, address)
            for _ in range(rng.randint(0, 2)):
                host.add_mdev(address, "nvidia-232")
        elif kind == "amd":
            host.add(address, "1002:74a1", "120000", driver="gim")
            host.add_vfs(address, rng.randint(1, 5), product="74b5")
        elif kind == "l40s":
            hosts.add_l40s(host, address, vfs=3)
        else:
            hosts.add_a100(host, address)
            if kind == "sriov":
                host.write(address, sriov_totalvfs=16, sriov_numvfs=0)
            if kind == "audio":
                host.add(address[:-1] + "1", "10de:22ba", "040300")
    return host


def write_nova_conf(rng: random.Random, host: Sysfs, folder: Path) -> list[Path]:
    """Over several files, under old and new names."""
    lines: list[Line] = [("pci", "report_in_placement", rng.random() < 0.9)]
    for _ in range(rng.randint(0, 4)):
        specs = [_spec(rng, host) for _ in range(rng.choice((1, 1, 2)))]
        text = json.dumps(specs[0] if len(specs) == 1 else specs)
        lines.append((*rng.choice(_SPEC_NAMES), text.replace(', "', ',\n    "', rng.randint(0, 1))))
    lines += _mdev_lines(rng, host)
    if rng.random() < 0.15:
        lines.append(rng.choice(_WRONG_LINES))
    rng.shuffle(lines)
    files = [folder / f"nova-{index}.conf" for index in range(rng.randint(1, 3))]
    for index, path in enumerate(files):
        chosen = lines[index :: len(files)]
        path.write_text("".join(f"[{group}]\n{key} = {value}\n" for group, key, value in chosen))
    return files


def _spec(rng: random.Random, host: Sysfs) -> dict[str, object]:
    folder = rng.choice([each for each in sorted(host.devices.iterdir()) if each.name[5:7] > "03"])
    at = PciAddress.parse(folder.name)
    spec: dict[str, object] = {}
    addresses = (
        *[str(at)] * 3,
        str(at).upper(),
        f"{at.bus:x}:{at.slot:x}.{at.function}",
        f"*:{at.bus:02x}:00.*",
        f":{at.bus:02x}:.{at.function}",
        {"bus": f"{at.bus:02x}"[0], "function": "[4-6]"},
        {"bus": f"{at.bus:02x}", "slot": "00$", "function": str(at.function)},
        dict(
            zip(
                ("domain", "bus", "slot", "function"),
                at.fields,
                strict=True,
            )
        ),
        None,
    )
    if address := rng.choice(addresses):
        spec["address"] = address
    for key, name in (("vendor_id", "vendor"), ("product_id", "device")):
        value = (folder / name).read_text().strip()
        if not address or rng.random() < 0.5:
            spec[key] = rng.choice((value[2:], value[2:], value[2:].upper(), value, "*"))
    return spec | {tag: rng.choice(values) for tag, values in _TAGS.items() if rng.random() < 0.12}


def _mdev_lines(rng: random.Random, host: Sysfs) -> list[Line]:
    parents = sorted(each.name for each in host.root.glob("sys/class/mdev_bus/*"))
    kinds = rng.sample(("nvidia-746", "nvidia-745", "nvidia-232", "nvidia-230"), rng.randint(0, 3))
    name = rng.choice(("enabled_mdev_types", "enabled_mdev_types", "enabled_vgpu_types"))
    lines: list[Line] = [("devices", name, ", ".join(kinds))]
    rng.shuffle(parents)
    for kind in kinds:
        group = rng.choice((f"mdev_{kind}", f"mdev_{kind}", f"vgpu_{kind}"))
        count = rng.choice((0, 1, 3, 4))
        # Now and then the next type gets the same address, which Nova refuses.
        chosen, parents = parents[:count], parents[count - (count > 0 and rng.random() < 0.1) :]
        if chosen:
            listed = [each.upper() if rng.random() < 0.1 else each for each in chosen]
            lines.append((group, "device_addresses", ",".join(listed)))
        if rng.random() < 0.4:
            lines.append((group, "max_instances", rng.randint(1, 6)))
        if rng.random() < 0.3:
            lines.append((group, "mdev_class", f"CUSTOM_TYPE_{kind[-3:]}"))
    return lines
