"""On MIG, only the GPU instances that exist are promised."""

import pytest

from lab import hosts

CARD, SMALL, LARGE = "0000:21:00.0", "nvidia-474", "nvidia-475"


@pytest.mark.parametrize(
    ("free", "minor", "expected"),
    [
        ({SMALL: 2}, 3, [2, 0]),
        ({SMALL: 7}, 0, [7, 0]),
        ({SMALL: 3, LARGE: 2}, 0, [1, 1]),
        ({SMALL: 2}, None, [1, 0]),
        ({}, 0, [0, 0]),
    ],
)
def test_free_vgpus_on_mig(host, discover, free, minor, expected):
    hosts.add_a100_on_mig(host, CARD, free, minor)
    (gpu,) = discover(host)["gpuDevices"]
    assert [each["availableInstances"] for each in gpu["mdevTypes"]] == expected


@pytest.mark.parametrize(("minor", "is_error"), [(0, True), (None, False)])
def test_doctor_calls_mig_overcommitted_only_if_it_knows(cli, host, tmp_path, minor, is_error):
    hosts.add_a100_on_mig(host, CARD, {SMALL: 2}, minor)
    (tmp_path / "nova.conf").write_text(
        f"[devices]\nenabled_mdev_types = {SMALL}\n[mdev_{SMALL}]\nmax_instances = 7\n"
    )
    (tmp_path / "agent.conf").write_text(f"[nova]\nconfig_files = {tmp_path}/nova.conf\n")
    done = cli("--config-file", tmp_path / "agent.conf", "doctor", "--sysroot", host.root)
    assert ("VGPU_OVERCOMMITTED" in done.out) == is_error
