"""The onboarding checks that need no server. Each test spoils a fit host in one way."""

import json

import pytest

from lab import faults, guests, hosts, mdev_driver
from lab.agent import Agent

A2, ONE, TWO, OTHER = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0", "0000:41:00.0"


@pytest.fixture
def agent(mixed, tmp_path):
    made = Agent(tmp_path / "agent", "hv", mixed.root, None, None)
    made.configure(placement={"owner": "agent"})
    made.set_guests()
    return made


@pytest.fixture
def onboard(cli, agent):
    def run(*arguments):
        done = cli("--config-file", agent.config, "onboard", "--format", "json", *arguments)
        document = json.loads(done.out)
        checks = {(each["name"], each["device"]): each for each in document["checks"]}
        failed = {key for key, each in checks.items() if each["result"] == "fail"}
        assert (done.status, document["passed"]) == (int(bool(failed)), not failed)
        return failed, {key: (each["result"], each["message"]) for key, each in checks.items()}

    return run


def mdevs(host):
    return {path.name for path in (host.root / "sys/bus/mdev/devices").iterdir()}


def test_a_fit_host_passes_and_what_could_not_run_is_skipped(onboard, mixed):
    with mdev_driver.running(mixed) as created:
        failed, checks = onboard()
    assert (failed, len(created), mdevs(mixed)) == (set(), 1, {hosts.MDEV})
    assert "nvidia-746" in checks["mdev_test", A2][1]
    results = {name: result for (name, device), (result, _) in checks.items() if device == A2}
    assert results == {
        **dict.fromkeys(("health", "driver", "iommu", "mdev_types", "mdev_test"), "pass"),
        **dict.fromkeys(("ecc", "numa", "crd", "traits", "vfio_group"), "skip"),
    }
    assert checks["vfio_group", ONE][0] == "pass"


def test_a_host_without_gpus_passes(onboard, agent, host):
    agent.configure(discovery={"sysroot": host.root})
    assert onboard() == (set(), {})


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda host: host.bind(ONE, None), {("driver", ONE)}),
        (
            lambda host: host.add(OTHER, "10de:2331", driver="nvidia", group=False),
            {("iommu", OTHER)},
        ),
        (
            lambda host: host.add(
                "0000:b2:00.0", "15b3:101d", "020000", driver="mlx5_core", group=23
            ),
            {("vfio_group", ONE)},
        ),
        (lambda host: (host.root / "dev/vfio/24").unlink(), {("vfio_group", TWO)}),
        (lambda host: host.remove_vfs(A2), {("driver", A2), ("mdev_types", A2)}),
        (lambda host: host.remove(TWO), {("health", TWO)}),
        (lambda host: faults.log_xid(host, A2, 48), {("health", A2), ("ecc", A2)}),
        (lambda host: host.write(TWO, vendor="?"), {("readable", TWO)}),
    ],
)
def test_one_fault_fails_its_own_check(onboard, agent, mixed, spoil, expected):
    agent.set_guests(guests.domain("keeps the test mdev away", hosts.MDEV))
    onboard()
    spoil(mixed)
    assert onboard()[0] == expected


def test_ecc_comes_from_dcgm(onboard, agent, exporter):
    agent.configure(health={"dcgm_url": exporter.url})
    for values, result in (
        ({"GPU_TEMP": 30}, "skip"),
        ({"ECC_DBE_VOL_TOTAL": 0, "ECC_SBE_VOL_TOTAL": 0}, "pass"),
        ({"ECC_DBE_VOL_TOTAL": 0, "ECC_SBE_VOL_TOTAL": 3}, "fail"),
    ):
        exporter.show(A2, **values)
        checks = onboard("--dry-run")[1]
        assert (checks["ecc", A2][0], checks["ecc", ONE][0]) == (result, "skip")


def test_numa_against_libvirts_cells_and_the_expected_layout(onboard, agent, mixed):
    mixed.write(TWO, numa_node=3)
    layout = f"17:00.0=0, {ONE}=0, {TWO}=3, {OTHER}=1"
    expected = {
        "expected_gpu_count": 4,
        "expected_models": "a100 40gb,10de:2331",
        "expected_numa_nodes": layout,
    }
    agent.configure(libvirt={"uri": "test:///default"}, lifecycle=expected)
    failed, checks = onboard("--dry-run")
    layout_failures = {("numa_layout", ONE), ("numa_layout", OTHER)}
    assert failed == {("numa", TWO), ("gpu_count", None), ("model", A2), *layout_failures}
    assert checks["numa", ONE][0] == "pass"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            lambda agent: agent.set_guests(guests.domain("g", hosts.MDEV, running=False)),
            "a guest holds",
        ),
        (lambda agent: agent.configure(libvirt={"uri": None}), "guests are unknown"),
        (lambda agent: agent.configure(placement={"owner": "nova"}), "Nova could schedule"),
    ],
)
def test_no_mdev_is_made_where_it_could_do_harm(onboard, agent, mixed, change, reason):
    change(agent)
    with mdev_driver.running(mixed) as created:
        result, message = onboard()[1]["mdev_test", A2]
    assert (result, reason in message, created) == ("skip", True, [])


def test_a_test_mdev_that_a_guest_has_grabbed_stays(onboard, agent, mixed):
    with mdev_driver.running(
        mixed, lambda uuid: agent.set_guests(guests.domain("g", uuid))
    ) as made:
        onboard()
    assert mdevs(mixed) == {hosts.MDEV, *made}


def test_a_create_file_that_leads_outside_the_sysroot_is_not_written(onboard, mixed, tmp_path):
    (tmp_path / "outside").write_text("")
    for path in mixed.devices.glob("*/mdev_supported_types/*/create"):
        path.unlink()
        path.symlink_to(tmp_path / "outside")
    assert onboard()[0] == {("mdev_test", A2)}
    assert (tmp_path / "outside").read_text() == ""
