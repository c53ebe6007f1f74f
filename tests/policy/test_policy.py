import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab import hosts
from node_agent.host.scan import scan
from node_agent.host.sysroot import Directory
from node_agent.model.gpu import Function, Gpu, Mdev, MdevType
from node_agent.model.host import Hardware, Host
from node_agent.model.pci import PciAddress, PciId
from node_agent.policy import catalogue, memory, traits
from node_agent.policy.capacity import available_instances
from node_agent.policy.classify import GpuRules
from node_agent.policy.snapshot import build_snapshot
from node_agent.policy.traits import PASSTHROUGH_CAPABLE, VGPU_CAPABLE

GPU = "0000:41:00.0"
SIZES = {f"size-{size}": size for size in (1, 2, 3, 4, 8, 12, 24)}


class Scans:
    """Scans one built host again and again, and carries over what is remembered."""

    def __init__(self, host):
        self.host, self.seen = host, ()

    def __call__(self, now=0, backend="qemu", mdev_types=(), model_traits=None):
        hardware = scan(Directory(str(self.host.root)), GpuRules())
        self.seen = memory.remember(
            self.seen, hardware, model_traits=model_traits or {}, vgpu_grace=100, now=now
        )
        return build_snapshot(Host(hardware), self.seen, backend, mdev_types)


@pytest.fixture
def rescan(host):
    return Scans(host)


@pytest.mark.parametrize(
    ("ids", "trait"),
    [
        ("10de:20f1", "CUSTOM_NVIDIA_A100_40GB"),
        ("10de:20b0", "CUSTOM_NVIDIA_A100_40GB"),
        ("10de:20b5", "CUSTOM_NVIDIA_A100_80GB"),
        ("10de:1eb8", "CUSTOM_NVIDIA_T4"),
        ("10de:1db8", "CUSTOM_NVIDIA_V100_32GB"),
        ("10de:26b1", "CUSTOM_NVIDIA_RTX_6000_ADA"),
        ("1002:7408", "CUSTOM_AMD_MI250X"),
    ],
)
def test_the_traits_of_a_passthrough_card(host, rescan, ids, trait):
    host.add(GPU, ids)
    by_id = "CUSTOM_GPU_" + ids.upper().replace(":", "_")
    assert rescan().root_traits == {trait, by_id, PASSTHROUGH_CAPABLE}


def test_no_catalogue_name_has_a_brand_word_or_a_form_factor():
    for pci_id, model in catalogue.MODELS.items():
        trait = traits.custom_name(catalogue.VENDORS[pci_id.vendor], model)
        assert re.fullmatch(r"CUSTOM(_[A-Z0-9]+)+", trait)
        assert not re.search("TESLA|QUADRO|INSTINCT|RADEON|SXM|PCIE|NVL|OAM", trait)


def test_a_model_trait_comes_from_configuration_and_never_from_pci_ids(host, rescan):
    host.add(GPU, "10de:2684", group=False)
    host.write(host.root / "usr/share/misc", **{"pci.ids": "10de  NVIDIA\n\t2684  RTX 4090"})
    assert rescan().root_traits == {"CUSTOM_GPU_10DE_2684"}
    assert "CUSTOM_MINE" in rescan(model_traits={PciId("10de", "2684"): "CUSTOM_MINE"}).root_traits


@pytest.mark.parametrize(
    ("address", "ids", "pci_class", "driver", "passable"),
    [
        ("0000:41:00.1", "10de:22ba", "040300", "snd_hda_intel", True),
        ("0000:40:01.0", "1022:1483", "060400", "pcieport", True),
        ("0000:42:00.0", "10de:20f1", "030200", "nvidia", True),
        ("0000:42:00.0", "15b3:101d", "020000", "mlx5_vfio_pci", True),
        ("0000:42:00.0", "15b3:101d", "020000", None, True),
        ("0000:42:00.0", "144d:a80a", "010802", "nvme", False),
    ],
)
def test_a_group_can_be_passed_unless_the_host_uses_another_device_in_it(
    host, rescan, address, ids, pci_class, driver, passable
):
    host.add(GPU, "10de:20f1", group=70)
    host.add(address, ids, pci_class, driver=driver, group=70)
    assert (PASSTHROUGH_CAPABLE in rescan().root_traits) == passable


def test_cloud_hypervisor_has_no_vgpus(host, rescan):
    hosts.add_t4(host, GPU)
    snapshot = rescan(backend="ch", mdev_types=["nvidia-230"])
    assert VGPU_CAPABLE not in snapshot.root_traits
    assert snapshot.offering.offers == ()
    assert "Cloud Hypervisor" in snapshot.offering.why_not[PciAddress.parse(GPU)]


def test_vgpu_capability_outlasts_a_late_driver_but_not_for_ever(host, rescan):
    hosts.add_a2(host, GPU, vfs=2)
    before = rescan(now=0).root_traits
    host.remove_vfs(GPU)
    host.bind(GPU, None)

    for now in (5000, 5099):
        snapshot = rescan(now)
        assert snapshot.root_traits == before
        assert (snapshot.offering.offers, snapshot.offering.unsure) == ((), {PciAddress.parse(GPU)})
    assert before - rescan(now=5100).root_traits == {VGPU_CAPABLE}


def test_a_card_moved_to_vfio_is_a_passthrough_card_at_once(host, rescan):
    hosts.add_a2(host, GPU, vfs=2)
    rescan()
    host.remove_vfs(GPU)
    host.bind(GPU, "vfio-pci")
    snapshot = rescan()
    assert VGPU_CAPABLE not in snapshot.root_traits
    assert [offer.resource_class for offer in snapshot.offering.offers] == ["CUSTOM_PCI_10DE_25B6"]


def test_a_full_vendor_vfio_card_is_vgpu_capable_with_no_memory(host, rescan):
    for vf in hosts.add_l40s(host, GPU):
        host.add_vendor_vfio(vf, hosts.L40S_TYPES, current=1155)
    assert VGPU_CAPABLE in rescan().root_traits


def test_an_unreadable_card_keeps_its_traits_and_a_removed_one_loses_them(host, rescan):
    host.add(GPU, "10de:25b6", subsystem_device="0x14a9")
    before = rescan().root_traits
    for attribute in ("subsystem_device", "vendor"):
        host.write(GPU, **{attribute: "?"})
        assert rescan().root_traits == before
    host.remove(GPU)
    assert rescan().root_traits == set()


def test_the_mdevs_type_wins_over_the_first_configured_one_that_fits(host, rescan):
    hosts.add_t4(host, GPU)
    preferred = ["nvidia-746", "nvidia-232", "nvidia-230"]
    assert "mdev_types" in rescan().offering.why_not[PciAddress.parse(GPU)]
    assert [(o.mdev_type, o.total) for o in rescan(mdev_types=preferred).offering.offers] == [
        ("nvidia-232", 4)
    ]
    host.add_mdev(GPU, "nvidia-230")
    assert [(o.mdev_type, o.total) for o in rescan(mdev_types=preferred).offering.offers] == [
        ("nvidia-230", 16)
    ]


def simulated_card(vfs, made):
    """A card of 24 units of memory, each of whose free VFs claims whatever still fits."""
    room = 24 - sum(SIZES[name] for name in made)
    functions = []
    for index in range(vfs):
        address = PciAddress(0, 1, 1 + index // 8, index % 8)
        mdevs = tuple(Mdev(str(index), name, address) for name in made[index : index + 1])
        claims = {name: int(not mdevs and size <= room) for name, size in SIZES.items()}
        functions.append(Function(address, mdev_available=claims, mdevs=mdevs))
    kinds = tuple(MdevType(name, None, 24 // size, size) for name, size in SIZES.items())
    physical = Function(PciAddress(0, 1, 0, 0))
    return Gpu(PciId("10de", "2236"), "", "", physical, vfs=tuple(functions), mdev_types=kinds)


def can_create(vfs, made, name):
    return any(vf.mdev_available[name] for vf in simulated_card(vfs, made).vfs)


@st.composite
def cards(draw):
    vfs, made = draw(st.integers(1, 32)), []
    for name in draw(st.lists(st.sampled_from(list(SIZES)), max_size=8)):
        if can_create(vfs, made, name):
            made.append(name)
    return vfs, made


@given(cards(), st.sampled_from(list(SIZES)))
def test_available_instances_is_what_creating_them_one_by_one_gives(card, name):
    vfs, made = card
    gpu = simulated_card(vfs, made)
    created = 0
    while can_create(vfs, made + [name] * created, name):
        created += 1
    assert available_instances(gpu, next(k for k in gpu.mdev_types if k.name == name)) == created


@given(cards(), st.permutations(list(SIZES)))
def test_offers_cover_every_mdev_and_fill_but_never_overbook_the_card(card, preferred):
    hardware = Hardware((simulated_card(*card),))
    seen = memory.remember((), hardware, model_traits={}, vgpu_grace=0, now=0)
    offers = build_snapshot(Host(hardware), seen, "qemu", preferred).offering.offers
    offered = [offer.mdev_type for offer in offers for _ in range(offer.total)]

    assert sum(SIZES[name] for name in offered) <= 24
    assert not Counter(card[1]) - Counter(offered)
    assert not all(can_create(card[0], offered, name) for name in offered)


names = st.frozensets(st.sampled_from("abcdef"))


@given(current=names, wanted=names, own=names)
def test_merging_traits_loses_no_one_elses_and_settles(current, wanted, own):
    merged = traits.merge(current, wanted, own)
    assert merged >= wanted | (current - own)
    assert not merged & (own - wanted)
    assert traits.merge(merged, wanted, own) == merged
