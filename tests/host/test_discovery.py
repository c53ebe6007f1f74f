import shutil

import pytest
import yaml

from lab import hosts
from lab.bench.startup import CLOUD_CLIENTS, imported_by

GPU = "0000:41:00.0"


def addresses(found):
    return [gpu["pciAddress"] for gpu in found["gpuDevices"]]


@pytest.mark.parametrize(
    ("ids", "pci_class", "vendor", "model"),
    [
        ("10de:20b5", "030200", "NVIDIA", "A100 80GB"),
        ("10de:26b1", "030000", "NVIDIA", "RTX 6000 Ada"),
        ("10de:7777", "030200", "NVIDIA", "Device 7777"),
        ("1002:66a1", "030000", "AMD", "MI50"),
        ("1002:7408", "038000", "AMD", "MI250X"),
        ("1002:74a5", "120000", "AMD", "MI325X"),
        ("8086:56c0", "038000", "Intel", "Flex 170"),
        ("8086:46a6", "030000", "Intel", "Device 46a6"),
        ("19e5:d802", "120000", "Huawei", "Ascend 910B"),
        ("1da3:1060", "120000", "Habana", "Gaudi3"),
        ("1d94:6211", "0b4000", "Hygon", "K100 AI"),
    ],
)
def test_gpus_and_accelerators_are_found(host, discover, ids, pci_class, vendor, model):
    host.add(GPU, ids, pci_class)
    (gpu,) = discover(host)["gpuDevices"]
    assert (gpu["vendor"], gpu["model"]) == (vendor, model)
    assert f"{gpu['vendorId']}:{gpu['productId']}" == ids


@pytest.mark.parametrize(
    ("ids", "pci_class"),
    [
        pytest.param("102b:0536", "030000", id="Matrox BMC"),
        pytest.param("1002:515e", "030000", id="ATI BMC"),
        pytest.param("19e5:1711", "030000", id="Huawei BMC"),
        pytest.param("1af4:1050", "038000", id="virtio"),
        pytest.param("1234:1111", "030000", id="QEMU"),
        pytest.param("10de:22a3", "068000", id="NVSwitch"),
        pytest.param("10de:22ba", "040300", id="audio"),
        pytest.param("19e5:a250", "120000", id="Kunpeng ZIP engine"),
        pytest.param("8086:0b30", "120000", id="Intel FPGA"),
        pytest.param("8086:37c8", "0b4000", id="QuickAssist"),
    ],
)
def test_lookalikes_are_not_gpus(host, discover, ids, pci_class):
    host.add(GPU, ids, pci_class)
    assert discover(host)["gpuDevices"] == []


def test_include_and_exclude_override_the_rules_but_a_vf_is_never_a_gpu(host, discover):
    host.add(GPU, "1b36:0010", "010802")
    host.add_vfs(GPU, 2)
    host.add("0000:42:00.0", "8086:46a6", "030000")
    config = "[discovery]\ninclude = 1B36:0010\nexclude = 0x8086:0x46a6, 10de:0000\n"
    assert addresses(discover(host, config)) == [GPU]


def test_every_field_of_a_vgpu_card(host, discover):
    vfs = hosts.add_a2(host, GPU)
    host.add_mdev(vfs[5], "nvidia-746")
    kinds = [("745", "2Q", 8, 0), ("746", "4Q", 4, 3), ("747", "8Q", 2, 0)]
    assert discover(host)["gpuDevices"] == [
        {
            "pciAddress": GPU,
            "vendor": "NVIDIA",
            "model": "A2",
            "vendorId": "10de",
            "productId": "25b6",
            "driver": "nvidia",
            "numaNode": 0,
            "iommuGroup": 5,
            "health": "Healthy",
            "mdevCapable": True,
            "mdevTypes": [
                {
                    "name": f"nvidia-{number}",
                    "description": f"NVIDIA A2-{size}",
                    "maxInstances": limit,
                    "availableInstances": free,
                }
                for number, size, limit, free in kinds
            ],
            "vgpuTypes": [],
        }
    ]


def test_what_is_unknown_is_left_out(host, discover):
    host.add(GPU, "10de:20f1", numa=-1, group=False)
    found = discover(host)
    assert not {"driver", "numaNode", "iommuGroup"} & found["gpuDevices"][0].keys()
    assert found["warnings"] == []


def test_the_subsystem_id_tells_an_a16_from_an_a2(host, discover):
    host.add(GPU, "10de:25b6", subsystem_vendor="0x10de", subsystem_device="0x14a9")
    assert discover(host)["gpuDevices"][0]["model"] == "A16"


def test_five_digit_domains_sort_by_number(host, discover):
    order = ["0000:41:00.0", "2000:00:00.0", "10000:01:00.0"]
    for address in order:
        host.add(address, "10de:1eb8")
    assert addresses(discover(host)) == order


def test_vfs_with_their_own_product_id_belong_to_their_card(host, discover):
    host.add(GPU, "1002:74a1", "120000", driver="gim")
    vfs = host.add_vfs(GPU, 12, product="74b5")
    found = discover(host)
    assert addresses(found) == [GPU]
    listed = found["gpu"]["devices"][0]["vfs"]
    assert [(vf["pciAddress"], vf["productId"]) for vf in listed] == [(vf, "74b5") for vf in vfs]


def test_the_other_members_of_an_iommu_group_are_listed(host, discover):
    host.add(GPU, "10de:26b1", "030000", group=70)
    host.add("0000:41:00.1", "10de:22ba", "040300", group=70, driver="snd_hda_intel")
    assert discover(host)["gpu"]["devices"][0]["iommuGroupMembers"] == [
        {"pciAddress": "0000:41:00.1", "pciClass": "0403", "driver": "snd_hda_intel"}
    ]


def test_a_group_that_vfio_made_up_is_no_iommu_group(host, discover):
    host.add(GPU, "10de:20f1", group=70)
    host.write(host.root / "sys/kernel/iommu_groups/70", name="vfio-noiommu")
    assert "iommuGroup" not in discover(host)["gpuDevices"][0]


def test_an_mdev_type_without_a_name_or_a_limit(host, discover):
    host.add(GPU, "8086:5912", "030000", driver="i915")
    folder = host.path(GPU) / "mdev_supported_types/i915-GVTg_V5_4"
    host.write(folder, description="low_gm_size: 128MB\nweight: 4", available_instances=2)
    assert discover(host)["gpuDevices"][0]["mdevTypes"] == [
        {
            "name": "i915-GVTg_V5_4",
            "description": "low_gm_size: 128MB weight: 4",
            "availableInstances": 2,
        }
    ]


def test_vendor_vfio_types_come_from_any_free_vf_and_sort_by_number(host, discover):
    busy, free = hosts.add_l40s(host, GPU)
    host.add_vendor_vfio(busy, hosts.L40S_TYPES, current=1150)
    host.add_vendor_vfio(free, {1150: "NVIDIA L40S-4Q", 941: "NVIDIA RTX6000-Ada-1Q"})
    found = discover(host)
    assert [kind["name"] for kind in found["gpuDevices"][0]["vgpuTypes"]] == ["941", "1150"]
    assert found["gpuDevices"][0]["mdevCapable"] is False
    assert found["gpu"]["devices"][0]["vfs"][0]["vgpuType"] == "1150"


@pytest.mark.parametrize(("power", "health"), [("D0", "Unhealthy"), ("D3cold", "Unknown")])
def test_config_space_is_read_only_while_the_card_is_awake(host, discover, power, health):
    (host.add(GPU, "10de:20f1", power_state=power) / "config").write_bytes(b"\xff" * 64)
    assert discover(host)["gpuDevices"][0]["health"] == health


@pytest.mark.parametrize("attribute", ["class", "vendor", "device"])
@pytest.mark.parametrize("content", [b"", b"\xff\xfe\x00", b"0xZZ\n", None])
def test_a_garbled_identity_costs_that_device_and_a_warning(mixed, discover, attribute, content):
    path = mixed.path("0000:b1:00.0") / attribute
    path.unlink()
    path.mkdir() if content is None else path.write_bytes(content)
    found = discover(mixed)
    assert addresses(found) == ["0000:17:00.0", "0000:ca:00.0"]
    (warning,) = found["warnings"]
    assert f"0000:b1:00.0/{attribute}" in warning


def test_a_garbled_attribute_costs_that_field_and_a_warning(mixed, discover):
    expected = discover(mixed)["gpuDevices"]
    del expected[1]["numaNode"]
    mixed.write("0000:b1:00.0", numa_node="\x1b[31m1_0")
    first_type = mixed.path("0000:17:00.4") / "mdev_supported_types/nvidia-746"
    (first_type / "description").write_bytes(b"\xff\xfe")
    mixed.write(first_type, available_instances="many")
    found = discover(mixed)
    assert found["gpuDevices"] == expected
    assert len(found["warnings"]) == 3
    assert all(warning.isprintable() for warning in found["warnings"])


def test_a_device_that_vanishes_costs_only_itself(mixed, discover):
    shutil.rmtree(mixed.path("0000:b1:00.0"))
    shutil.rmtree(mixed.path("0000:17:01.0"))
    found = discover(mixed)
    assert addresses(found) == ["0000:17:00.0", "0000:ca:00.0"]
    assert len(found["gpu"]["devices"][0]["vfs"]) == 15
    assert "/sys/bus/pci/devices/0000:b1:00.0 vanished during the scan" in found["warnings"]


def test_attributes_with_other_line_ends_and_padding_read_the_same(mixed, discover):
    expected = discover(mixed)
    for path in (mixed.root / "sys/devices").rglob("*"):
        if path.is_file() and not path.is_symlink() and path.name != "config":
            path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n").ljust(4096, b"\0"))
    assert discover(mixed) == expected


def test_the_table_and_yaml_say_what_json_says(mixed, cli, discover):
    mixed.add(GPU, "10de:1e30")
    table = cli("discover", "--sysroot", mixed.root).out.splitlines()
    as_yaml = cli("--format", "yaml", "--sysroot", mixed.root, "discover").out
    assert table[1].split()[:5] == ["0000:17:00.0", "NVIDIA", "A2", "10de:25b6", "nvidia"]
    assert yaml.safe_load(as_yaml) == discover(mixed)
    assert 'productId: "1e30"' in as_yaml


def test_discover_imports_no_cloud_client(mixed):
    imported = imported_by("discover", "--sysroot", str(mixed.root))
    assert "oslo_config" in imported
    assert not imported & (CLOUD_CLIENTS | {"libvirt", "oslo_service", "eventlet"})
