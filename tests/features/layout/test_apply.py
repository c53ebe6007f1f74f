"""`layout apply` and `layout show` on every kind of card."""

import json
import os

import pytest

from lab import guests

GPU, OTHER = "0000:17:00.0", "0000:3b:00.0"
CREATE, REMOVE = "create vGPU", "remove vGPU"


@pytest.mark.mig
@pytest.mark.parametrize(
    ("model", "entry", "vgpus", "instances"),
    [
        ("T4", "vgpu: T4-4Q", {"T4-4Q": 4}, {}),
        ("T4", "vgpu: {nvidia-230: 3}", {"T4-1Q": 3}, {}),
        ("A2", "vgpu: A2-4Q", {"A2-4Q": 4}, {}),
        ("A2", "vfs: 16", {}, {}),
        ("L40S", "vgpu: {L40S-12Q: 4}", {"L40S-12Q": 4}, {}),
        ("L40S", "vgpu: l40s-1q", {"L40S-1Q": 32}, {}),
        ("L40S", "vgpu: {L40S-4Q: 3, L40S-24Q: 1}", {"L40S-4Q": 3, "L40S-24Q": 1}, {}),
        (
            "A100",
            "mig: {1g.5gb: 2, 2g.10gb: 1, 3g.20gb: 1}",
            {},
            {"1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1},
        ),
        ("A100", "mig: {1c.3g.20gb: 4}", {}, {"3g.20gb": 2}),
        (
            "A100",
            "vgpu: {A100-1-5C: 3, A100-2-10C: 2}",
            {"A100-1-5C": 3, "A100-2-10C": 2},
            {"1g.5gb": 3, "2g.10gb": 2},
        ),
        ("H100", "vgpu: H100-3-40C", {"H100-3-40C": 2}, {"3g.40gb": 2}),
        ("H100", "passthrough: true", {}, {}),
    ],
)
def test_a_bare_card_gets_its_layout_once_and_again_after_a_reboot(
    site, model, entry, vgpus, instances
):
    site.driver.add(GPU, model)
    site.want(f"{{{entry}}}")
    assert site.states() == {GPU: "drifted"}
    assert site.apply(flags=["--dry-run"])
    assert (site.driver.effects, site.agent.state_path.exists()) == (0, False)

    first = site.apply()
    assert (site.driver.vgpus(GPU), site.driver.instances(GPU)) == (vgpus, instances)
    assert (site.states(), site.fences()) == ({GPU: "applied"}, {})
    effects, mdevs = site.driver.effects, site.mdevs()
    assert (site.apply(), site.driver.effects) == ([], effects)

    # The host as it is now is a layout that needs no change.
    wanted = site.file.read_text()
    site.file.write_text(site.run("generate", "layout").out)
    assert (site.apply(), site.states()) == ([], {GPU: "applied"})
    site.file.write_text(wanted)

    site.driver.reboot()
    again = site.apply()
    assert again in (first, [each for each in first if each != "set MIG mode"])
    assert (site.driver.vgpus(GPU), site.driver.instances(GPU), site.mdevs()) == (
        vgpus,
        instances,
        mdevs,
    )


@pytest.mark.mig
def test_any_layout_follows_any_other(site):
    site.driver.add(GPU, "H100")
    for entry, vgpus, instances, bound in [
        ("vgpu: H100-80C", {"H100-80C": 1}, {}, "nvidia"),
        ("vgpu: {H100-1-10C: 2}", {"H100-1-10C": 2}, {"1g.10gb": 2}, "nvidia"),
        ("passthrough: true", {}, {}, "vfio-pci"),
        ("mig: {7g.80gb: 1}", {}, {"7g.80gb": 1}, "nvidia"),
        ("vgpu: H100-80C", {"H100-80C": 1}, {}, "nvidia"),
    ]:
        site.apply(f"{{{entry}}}")
        assert (site.driver.vgpus(GPU), site.driver.instances(GPU)) == (vgpus, instances)
        assert site.driver.driver_of(GPU) == bound


@pytest.mark.mig
def test_only_the_difference_is_changed(site):
    site.driver.add(GPU, "A2")
    site.driver.add(OTHER, "A100")
    site.apply("{model: A2, vgpu: {A2-4Q: 2}}", "{model: A100 40GB, mig: {3g.20gb: 1, 1g.5gb: 3}}")
    before, kept = site.mdevs(), dict(site.driver.cards[OTHER].instances)
    changes = site.apply(
        "{model: A2, vgpu: {A2-4Q: 3}}", "{id: 10de:20f1, mig: {3g.20gb: 1, 1g.5gb: 1, 2g.10gb: 1}}"
    )
    assert sorted(changes) == [
        "create MIG instance",
        CREATE,
        "destroy MIG instance",
        "destroy MIG instance",
    ]
    assert before.items() < site.mdevs().items()
    assert sum(each in kept.values() for each in site.driver.cards[OTHER].instances.values()) == 2
    assert site.apply("{model: A2, vgpu: A2-8Q}") == [REMOVE] * 3 + [CREATE] * 2
    assert site.states() == {GPU: "applied", OTHER: "unmanaged"}


def test_a_later_entry_wins_and_nothing_runs_for_a_host_in_its_layout(site):
    for address in (GPU, OTHER):
        site.driver.add(address, "L40S")
    site.apply("{vgpu: L40S-24Q}", f"{{address: {OTHER}, vgpu: L40S-12Q}}")
    assert [site.driver.vgpus(each) for each in (GPU, OTHER)] == [{"L40S-24Q": 2}, {"L40S-12Q": 4}]
    calls, written = len(site.driver.calls), site.agent.state_path.stat().st_mtime_ns
    assert site.apply() == []
    assert (len(site.driver.calls), site.agent.state_path.stat().st_mtime_ns) == (calls, written)
    assert site.cards()[OTHER] == {
        "pciAddress": OTHER,
        "state": "applied",
        "wanted": {"vgpu": "L40S-12Q"},
        "actual": {"vgpu": {"L40S-12Q": 4}},
        "message": "",
        "order": None,
    }


def test_intel_vfs_go_through_zero(site, host):
    site.driver.add_flex(GPU)
    assert site.apply("{vfs: 4}") == ["enable VFs"]
    assert site.apply("{vfs: 2}") == ["disable VFs", "enable VFs"]
    assert len(list(host.path(GPU).glob("virtfn*"))) == 2
    assert site.apply("{passthrough: true}") == ["disable VFs", "bind"]
    assert site.apply("{vfs: 1}") == ["bind", "enable VFs"]
    assert site.driver.driver_of(GPU) == "xe"


@pytest.mark.mig
@pytest.mark.parametrize(
    ("model", "first", "entry", "why"),
    [
        ("A2", "vgpu: A2-4Q", "vgpu: {A2-8Q: 3}", "at most 2 of A2-8Q"),
        ("A2", "vgpu: A2-4Q", "vgpu: A2-9Q", "no vGPU type A2-9Q. It has A2-2Q, A2-4Q"),
        ("A2", "vgpu: A2-4Q", "vgpu: {A2-8Q: 1, A2-2Q: 1}", "different sizes"),
        ("A2", "vgpu: A2-4Q", "mig: {1g.5gb: 1}", "has no MIG"),
        ("A2", "vgpu: A2-4Q", "vfs: 4", "all 16 VFs or none"),
        ("L40S", "vgpu: L40S-12Q", "vgpu: {L40S-24Q: 2, L40S-4Q: 1}", "need 52 GB"),
        ("L40S", "vgpu: L40S-12Q", "vgpu: L40S-13Q", "no vGPU type"),
        ("A100", "vgpu: A100-10C", "mig: {4g.20gb: 1, 3g.20gb: 1, 1g.5gb: 1}", "do not fit"),
        ("A100", "mig: {7g.40gb: 1}", "mig: {1g.6gb: 1}", "no MIG profile 1g.6gb"),
        ("A100", "mig: {7g.40gb: 1}", "vgpu: {A100-1-5C: 1, A100-10C: 1}", "both time-sliced"),
    ],
)
def test_what_cannot_fit_is_refused_before_anything_is_undone(site, model, first, entry, why):
    site.driver.add(GPU, model)
    site.apply(f"{{{first}}}")
    effects = site.driver.effects
    assert site.apply(f"{{{entry}}}", status=1) == []
    assert why in site.errors
    assert (site.driver.effects, site.fences(), site.states()) == (effects, {}, {GPU: "failed"})


@pytest.mark.mig
@pytest.mark.parametrize(
    ("model", "entry", "fault", "why"),
    [
        ("A2", "vgpu: A2-8Q", "busy", "Cannot obtain unbindLock"),
        ("A2", "vgpu: A2-8Q", "silent", "does not have 16 VFs"),
        ("A2", "vgpu: A2-8Q", "cut", "status 137"),
        ("A2", "vgpu: A2-8Q", "hang", "did not end within 1 s"),
        ("L40S", "vgpu: L40S-48Q", "early", "show no vGPU types"),
        ("A100", "mig: {7g.40gb: 1}", "in-use", "pending until it is reset"),
        ("H100", "mig: {7g.80gb: 1}", "lies", "has had no effect"),
    ],
)
@pytest.mark.slow
def test_a_failure_leaves_one_card_fenced_and_the_next_run_mends_it(site, model, entry, fault, why):
    site.driver.add(GPU, model)
    site.driver.add(OTHER, "T4")
    site.agent.configure(
        layout={"timeout": 1} if fault == "hang" else {}, health={"fencing": "report"}
    )
    site.driver.faults[fault, GPU] = 99
    site.apply(f"{{{entry}}}", "{model: T4, vgpu: T4-4Q}", status=1)
    assert why in site.errors
    assert site.states() == {GPU: "failed", OTHER: "applied"}
    assert {address: why in each for address, each in site.fences().items()} == {GPU: True}

    site.driver.faults.clear()
    site.agent.configure(layout={"timeout": None})
    site.apply()
    assert (site.states(), site.fences()) == ({GPU: "applied", OTHER: "applied"}, {})


@pytest.mark.mig
def test_passing_trouble_and_older_drivers_are_no_failure(site):
    site.driver.add(GPU, "L40S")
    site.driver.add(OTHER, "A100")
    site.driver.faults.update({("busy", GPU): 2, ("no-list", GPU): 99, ("no-starts", OTHER): 99})
    site.apply(
        "{model: L40S, vgpu: L40S-12Q}",
        "{model: A100 40GB, mig: {1g.5gb: 2, 2g.10gb: 1, 3g.20gb: 1}}",
    )
    # A full card lists no types, so they are known from when it was empty.
    assert site.apply("{model: L40S, vgpu: L40S-24Q}") == [REMOVE] * 4 + [CREATE] * 2


def test_a_half_changed_card_stays_fenced_when_the_layout_lets_go_of_it(site):
    site.driver.add(GPU, "A2")
    site.driver.faults["cut", GPU] = 1
    site.apply("{vgpu: A2-8Q}", status=1)
    site.want()
    site.apply()
    assert "--force" in site.run("unfence", GPU).err
    site.agent.configure(layout={"file": None})
    site.run("sync")
    assert list(site.fences()) == [GPU]
    assert (site.run("unfence", GPU).status, site.fences()) == (0, {})


@pytest.mark.parametrize("running", [True, False])
def test_a_card_with_a_guest_waits_fenced_and_is_reshaped_when_it_is_free(site, running):
    site.driver.add(GPU, "A2")
    site.apply("{vgpu: {A2-4Q: 2}}")
    mdevs = site.mdevs()
    site.agent.set_guests(guests.domain("tenant", min(mdevs), running=running))
    assert site.apply("{vgpu: A2-8Q}", status=1) == []
    assert "the guest tenant" in site.errors
    assert (site.mdevs(), site.states(), list(site.fences())) == (mdevs, {GPU: "waiting"}, [GPU])

    # A card that only has too few or too many of the right type goes on serving.
    for count in (3, 1):
        assert site.apply(f"{{vgpu: {{A2-4Q: {count}}}}}", status=1) == []
        assert site.fences() == {}

    site.agent.set_guests()
    site.apply("{vgpu: A2-8Q}")
    assert (site.driver.vgpus(GPU), site.fences()) == ({"A2-8Q": 2}, {})


def test_nothing_is_changed_while_the_guests_are_unknown(site, tmp_path):
    site.driver.add(GPU, "T4")
    site.agent.configure(libvirt={"uri": f"test://{tmp_path}/absent.xml"})
    assert site.apply("{vgpu: T4-4Q}", status=1) == []
    assert (site.states(), site.fences()) == ({GPU: "waiting"}, {})


@pytest.mark.mig
def test_a_card_that_a_process_has_open_is_not_unbound(site, host):
    site.driver.add(GPU, "H100")
    host.write(host.root / "proc/driver/nvidia/gpus" / GPU, information="Device Minor: \t 0")
    host.write(host.root / "proc/77", comm="dcgm-exporter")
    (host.root / "proc/77/fd").mkdir()
    os.symlink("/dev/nvidia0", host.root / "proc/77/fd/3")
    assert site.apply("{passthrough: true}", status=1) == []
    assert "dcgm-exporter (pid 77)" in site.errors


def test_a_group_is_passed_through_only_as_a_whole(site, host):
    for address in (GPU, OTHER):
        host.add(address, "10de:20f1", driver="nvidia", group=70)
    assert site.apply(f"{{address: {GPU}, passthrough: true}}", status=1) == []
    assert f"group has {OTHER}" in site.errors
    site.apply("{passthrough: true}")
    assert [site.driver.driver_of(each) for each in (GPU, OTHER)] == ["vfio-pci"] * 2


def test_under_a_sysroot_only_a_named_program_runs(site):
    site.driver.add(GPU, "A2")
    site.agent.configure(layout={"sriov_manage": None, "nvidia_smi": None})
    assert site.apply("{vgpu: A2-4Q}", status=1) == []
    assert "[layout] sriov_manage" in site.errors
    assert (site.driver.calls, site.fences()) == ([], {})


def test_defined_mdevs_are_started_or_undefined_so_that_nova_can_start(site, host):
    site.driver.add(GPU, "A2")
    names = [guests.guest_id(each) for each in ("fits", "stale")]
    for name, vf, kind in zip(
        names, ("0000:17:01.5", "0000:17:00.4"), ("nvidia-747", "nvidia-745"), strict=True
    ):
        host.write(host.root / "etc/mdevctl.d" / vf, **{name: json.dumps({"mdev_type": kind})})
    site.apply("{vgpu: A2-8Q}")
    assert site.mdevs()[names[0]] == "0000:17:01.5"
    assert [each.name for each in host.root.glob("etc/mdevctl.d/*/*")] == names[:1]


def test_the_table_says_what_is_to_do(site):
    site.driver.add(GPU, "A2")
    site.want("{vgpu: {A2-4Q: 4}}")
    done = site.run("layout", "show")
    assert done.status == 1
    assert f"{GPU}  A2     drifted  4 x A2-4Q  bare" in done.out
    assert "To do: enable VFs, create." in done.out


@pytest.mark.mig
def test_a_process_on_one_mig_instance_keeps_all_seven(site):
    card = site.driver.add(GPU, "A100")
    site.apply("{mig: {1g.5gb: 7}}")
    card.instances[4].process = 4242
    effects = site.driver.effects
    assert site.apply("{mig: {7g.40gb: 1}}", status=1) == []
    assert "the process python3 (pid 4242)" in site.errors
    assert (site.states(), site.driver.effects) == ({GPU: "waiting"}, effects)
    card.instances[4].process = None
    site.apply()
    assert (site.driver.instances(GPU), site.fences()) == ({"7g.40gb": 1}, {})


@pytest.mark.mig
@pytest.mark.parametrize("before", ["mig: {3g.20gb: 2}", "vgpu: {A100-2-10C: 1}", "mig: {}"])
def test_a_card_leaves_mig_mode_before_it_is_passed_through(site, before):
    card = site.driver.add(GPU, "A100")
    site.apply(f"{{{before}}}")
    assert site.apply("{passthrough: true}")[-2:] == ["set MIG mode", "bind"]
    assert (card.mig, card.pending, site.states()) == (False, False, {GPU: "applied"})

    # From then on the mode is its tenant's.
    card.pending = True
    site.driver.reboot()
    assert (site.apply(), card.mig) == (["bind"], True)


def test_a_card_that_cannot_mix_sizes_keeps_its_vgpu(site):
    site.driver.add(GPU, "P40")
    site.apply("{vgpu: {P40-12Q: 1}}")
    had = site.mdevs()
    assert site.apply("{vgpu: {P40-12Q: 1, P40-6Q: 2}}", status=1) == []
    assert ("different sizes" in site.errors, site.mdevs(), site.fences()) == (True, had, {})
