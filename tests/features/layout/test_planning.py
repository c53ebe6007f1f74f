"""The MIG placement against brute force, and the layout files."""

import gzip
import itertools
import json
import random
import textwrap
from collections import Counter

import pytest

from node_agent.features.layout import layout_file
from node_agent.features.layout.model import CannotFit, GpuInstance, Shape
from node_agent.features.layout.policy import mig
from node_agent.model.errors import BadInput

GPU, OTHER = "0000:17:00.0", "0000:3b:00.0"
OWN = "version: 1\nlayouts:\n  vdi:\n    - model: A2\n      vgpu: A2-4Q\n"


def every_arrangement(profiles):
    """Each set of (profile, start) that shares no slice, by trying every subset's next member."""
    places = [(each, start) for each in profiles for start in each.starts]
    found = [((), frozenset())]
    for profile, start in places:
        slices = frozenset(range(start, start + profile.size))
        found += [
            ((*chosen, (profile.name, start)), taken | slices)
            for chosen, taken in found
            if not taken & slices
            and sum("+me" in n for n in (*(c[0] for c in chosen), profile.name)) < 2
        ]
    return [set(chosen) for chosen, _ in found]


@pytest.mark.parametrize("model", ["A100 40GB", "A30"])
def test_a_placement_is_found_whenever_one_exists_and_keeps_the_most(model):
    profiles, chance = mig.usual_profiles(model), random.Random(18)
    sizes, by_names = {each.name: each.size for each in profiles}, {}
    for each in (arrangements := every_arrangement(profiles)):
        by_names.setdefault(tuple(sorted(name for name, _ in each)), []).append(each)
    fitted = 0
    for count in range(9):
        for names in itertools.combinations_with_replacement(sorted(sizes), count):
            before = chance.choice(arrangements)
            existing = [
                GpuInstance(n, name, at, sizes[name]) for n, (name, at) in enumerate(before)
            ]
            try:
                placed = mig.place([*map(mig.Wanted, names)], profiles, existing)
            except CannotFit:
                assert names not in by_names
                continue
            fitted += 1
            assert {(each.profile.name, each.start) for each in placed} in by_names[names]
            most = max(len(before & each) for each in by_names[names])
            assert sum(bool(each.existing) for each in placed) == most
    assert fitted == len(by_names) > 10


def test_split_instances_share_as_few_as_can_be():
    found = mig.instances_for({"1c.3g.20gb": 2, "2c.3g.20gb": 2, "1g.5gb": 1}, with_compute=True)
    assert Counter((e.profile, e.compute) for e in found) == {
        ("3g.20gb", (1, 2)): 2,
        ("1g.5gb", (1,)): 1,
    }


def parse(text):
    return layout_file.parse("f.yaml", text.encode() if isinstance(text, str) else text)


@pytest.mark.parametrize(
    "saved",
    [
        OWN.replace("\n", "\r\n").encode("utf-8-sig"),
        OWN.encode("utf-16"),
        f"# für die VDI\n---\n{OWN}---\n".encode("cp1252"),
        '{"version": 1, "layouts": {"vdi": [{"model": "A2", "vgpu": "A2-4Q"}]}}',
        'version: "1"\nlayouts:\n  vdi:\n'
        "  - <<: &base {model: A2, vgpu: A2-8Q}\n    vgpu: A2-4Q  # more\n",
    ],
)
def test_an_ordinary_file_gives_the_same_as_a_clean_one(saved):
    assert parse(saved) == parse(OWN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("vgpu:", "vpgu:", "f.yaml:5: vpgu is an unknown key; did you mean vgpu?"),
        ("layouts", "layout", "f.yaml:2: layout is an unknown key"),
        ("version: 1", "version: 2", "f.yaml:1: version must be 1"),
        ("vgpu: A2-4Q", "model: T4", "f.yaml:5: model is given twice"),
        ("vgpu: A2-4Q", "vgpu: {A2-4Q: 0}", "f.yaml:5: a number from 1"),
        ("vgpu: A2-4Q", "vgpu:", "f.yaml:5: a single value"),
        ("vgpu: A2-4Q", "mig: {1g10gb: 1}", "f.yaml:5: 1g10gb is no MIG profile"),
        ("vgpu: A2-4Q", "passthrough: false", "f.yaml:4: it needs passthrough: true"),
        ("model: A2", "passthrough: true", "f.yaml:4: passthrough cannot go with"),
        ("model: A2", "address: 17:00", "f.yaml:4: '17:00'"),
        ("model: A2", "model: []", "f.yaml:4: a list with entries"),
        ("      vgpu", "\tvgpu", "f.yaml:5: it is not YAML"),
        ("- model: A2", "- &a\n      <<: *a", "with its aliases expanded"),
        (OWN, "", "f.yaml:1: it is empty"),
        (OWN, "[" * 5000, " nest"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(BadInput) as raised:
        parse(OWN.replace(old, new))
    assert message in str(raised.value)


def test_a_broken_file_or_an_unknown_name_changes_nothing(site):
    site.driver.add(GPU, "A2")
    site.file.write_text(OWN.replace("vgpu", "vgpus"))
    done = site.run("layout", "apply")
    assert (done.status, f"{site.file}:5" in done.err) == (2, True)
    assert "LAYOUT_INVALID" in site.run("doctor").out
    site.file.write_bytes(gzip.compress(b"#" * (2 << 20)))
    assert "larger than 256 KiB" in site.run("layout", "apply").err
    site.file.write_text(OWN)
    site.agent.configure(layout={"name": "vd1"})
    done = site.run("layout", "apply")
    assert (done.status, "The file has vdi" in done.err, site.driver.effects) == (2, True, 0)


def test_nvidias_own_files_are_read_as_they_are(shared):
    def read(name):
        path = str(shared / "samples/layouts" / name)
        return layout_file.parse(path, layout_file.read(path))

    assert read("mig-parted-default.yaml")["all-1g.24gb-me"].entries[0].shape == Shape(
        mig={"1g.24gb-me": 4}
    )
    first = read("vgpu-default-configmap.yaml.gz")["default"].entries[0]
    assert (str(first.ids[0][0]), first.shape) == ("10de:1db1", Shape(vgpus={"V100X-8Q": 2}))


def test_vgpu_device_managers_indexes(site, shared):
    for address in (GPU, OTHER):
        site.driver.add(address, "T4")
    site.driver.add_flex("0000:05:00.0")
    site.file.write_text((shared / "samples/layouts/vgpu-t4.yaml").read_text())
    site.agent.configure(layout={"name": "T4-medium"})
    site.apply(status=1)
    assert (site.driver.vgpus(GPU), site.driver.vgpus(OTHER)) == ({"T4-4Q": 4}, {})
    assert f"{OTHER} has failed. It has no vGPU type T4-8Q" in site.errors


@pytest.mark.mig
def test_mig_parteds_all_skips_cards_without_mig_and_a_doubtful_index_is_refused(
    site, shared, host
):
    site.driver.add(GPU, "T4")
    site.driver.add(OTHER, "A100")
    site.file.write_text((shared / "samples/layouts/mig-parted-example.yaml").read_text())
    site.agent.configure(layout={"name": "all-balanced"})
    site.apply()
    assert site.driver.instances(OTHER) == {"1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1}
    assert site.states() == {GPU: "unmanaged", OTHER: "applied"}

    for bus in (4, 5, 6):
        host.add(f"0000:0{bus}:00.0", "10de:20f1", driver="vfio-pci")
    site.agent.configure(layout={"name": "custom-config"})
    assert site.apply(status=1) == []
    assert f"The index of {OTHER} is in doubt" in site.errors


def indented(text, spaces):
    return textwrap.indent(text, " " * spaces)


CONFIG_MAP = f"kind: ConfigMap\ndata:\n  notes: none\n  layout.yaml: |\n{indented(OWN, 4)}"
EARLIER_COPY = json.dumps({"version": 1, "layouts": {"vdi": []}})


@pytest.mark.parametrize(
    "saved",
    [
        f"kind: Namespace\n---\n{CONFIG_MAP}---\nkind: Role\nrules: [{{verbs: [get]}}]\n",
        f"items:\n- metadata: {{annotations: {{a: '{EARLIER_COPY}'}}}}\n{indented(CONFIG_MAP, 2)}",
        f"image: agent\nlayout:\n{indented(OWN, 2)}gates: {{enabled: true}}\n",
        f"version: 25.3\nui: {{layouts: wide}}\nmigManager:\n  config:\n{indented(CONFIG_MAP, 4)}",
        json.dumps({"kind": "ConfigMap", "data": {"layout.yaml": OWN}}),
        f"{OWN}---\n{OWN}",
    ],
    ids=["manifest", "list", "values", "nested values", "json", "twice"],
)
def test_a_layout_is_found_where_people_keep_it(saved):
    assert parse(saved) == parse(OWN)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (f"kind: Namespace\n---\n{CONFIG_MAP}".replace("vgpu", "vpgu"), "f.yaml:11: vpgu is"),
        (f"layout:\n{indented(OWN, 2)}".replace("  version: 1\n", ""), "f.yaml:2: version must"),
        (f"{OWN}---\n{OWN.replace('4Q', '8Q')}", "f.yaml:7: the file has another layout by"),
        ("kind: Namespace\n---\nlayout: {}\n", "nothing in it has version and one of layouts"),
    ],
    ids=["line", "version", "clash", "none"],
)
def test_a_mistake_inside_a_larger_file_is_named_with_its_line(saved, message):
    with pytest.raises(BadInput, match=message):
        parse(saved)


def repeated(alias, count):
    return f"[{', '.join([alias] * count)}]"


@pytest.mark.parametrize(
    "layouts",
    [
        f"a: [&e {{vfs: 1, model: {repeated('x', 4000)}}}]\n  b: {repeated('*e', 8000)}",
        f"a: [{{vfs: 1, model: &m {'x' * 100_000}}}, {{vfs: 1, model: {repeated('*m', 12_000)}}}]",
        "a: &a0 [{vfs: 1}]\n"
        + "".join(f"  a{n + 1}: &a{n + 1} {repeated(f'*a{n}', 9)}\n" for n in range(12)),
        "a: [&m0 {vfs: 1}, "
        + ", ".join(f"&m{n + 1} {{<<: {repeated(f'*m{n}', 9)}}}" for n in range(12))
        + "]",
    ],
    ids=["entries", "text", "lists", "merges"],
)
@pytest.mark.parametrize("wrap", [str, lambda text: f"data:\n  f: |\n{indented(text, 4)}"])
def test_aliases_count_as_all_that_they_repeat(layouts, wrap):
    with pytest.raises(BadInput, match="more than 200,000 values with its aliases expanded"):
        parse(wrap(f"version: 1\nlayouts:\n  {layouts}\n"))


def test_a_gzip_file_that_is_cut_short_or_damaged_is_never_read_in_part(site):
    site.driver.add(GPU, "T4")
    text = b"version: 1\nlayouts:\n  a:\n  - vgpu: {T4-1Q: 1}\n  - vgpu: {T4-4Q: 1}\n"
    packed = gzip.compress(text, compresslevel=0)
    # gzip files may be joined, as by `>>`.
    site.file.write_bytes(gzip.compress(text[:47]) + gzip.compress(text[47:]))
    site.apply()
    for spoilt in (packed[: packed.rindex(b"  - vgpu")], packed[:-1], packed.replace(b"4Q", b"1Q")):
        site.file.write_bytes(spoilt)
        done = site.run("layout", "apply")
        assert (done.status, "cut short" in done.err) == (2, True)
    assert site.driver.vgpus(GPU) == {"T4-4Q": 1}


@pytest.mark.mig
@pytest.mark.parametrize(
    "text",
    [
        "{version: 1, layouts: {a: [{model: T44, vgpu: T4-4Q}]}}",
        "{version: v1, mig-configs: {a: [{device-filter: ['0x20B210DE'], devices: all, "
        "mig-enabled: true, mig-devices: {1g.10gb: 7}}]}}",
    ],
    ids=["model", "filter"],
)
def test_a_layout_that_picks_no_card_says_so(site, text):
    site.driver.add(GPU, "H100")
    site.file.write_text(text)
    for command in (["apply"], ["apply", "--dry-run"], ["show"]):
        done = site.run("layout", *command)
        assert (done.status, "picks none" in done.err, "H100 80GB (10de:2331)" in done.err) == (
            1,
            True,
            True,
        )
    assert "LAYOUT_PICKS_NO_GPU" in site.run("doctor").out


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_entries_for_one_id_each_model_gets_its_own(site, order):
    site.driver.add(GPU, "A16")
    site.driver.add(OTHER, "A2")
    entries = [
        {"device-filter": "0x25B610DE", "devices": "all", "vgpu-devices": {name: 2}}
        for name in ("A16-8Q", "A2-8Q")
    ]
    site.file.write_text(json.dumps({"version": "v1", "vgpu-configs": {"a": entries[::order]}}))
    site.apply()
    assert [site.driver.vgpus(card) for card in (GPU, OTHER)] == [{"A16-8Q": 2}, {"A2-8Q": 2}]
