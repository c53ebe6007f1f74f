import json
import subprocess

import pytest

from lab import paths

NAMES = [path.name.removesuffix(".tar.gz") for path in sorted(paths.SHARED.glob("hosts/*.tar.gz"))]


@pytest.mark.parametrize("name", NAMES or ["absent"])
def test_a_recording_gives_its_expected_gpus_packed_unpacked_and_recaptured(
    shared, name, cli, discover, tmp_path
):
    tarball = shared / "hosts" / f"{name}.tar.gz"
    expected = json.loads((shared / "hosts" / f"{name}.expected.json").read_text())["gpuDevices"]
    found = discover(tarball)

    assert found["warnings"] == []
    for gpu, wanted in zip(found["gpuDevices"], expected, strict=True):
        assert {field: gpu.get(field) for field in wanted} == wanted
        assert ("numaNode" in gpu) == ("numaNode" in wanted)

    (tmp_path / "tree").mkdir()
    subprocess.run(["tar", "-xf", tarball, "-C", tmp_path / "tree"], check=True)
    assert discover(tmp_path / "tree") == found
    assert cli("capture", tmp_path / "again.tar.gz", "--sysroot", tmp_path / "tree").status == 0
    assert discover(tmp_path / "again.tar.gz") == found


def test_the_a2_recording_has_its_vfs_and_mdevs(shared, discover):
    found = discover(shared / "hosts/dl360-a2-vgpu.tar.gz")
    (card,) = found["gpu"]["devices"]

    assert found["gpuDevices"][0]["model"] == "A2"
    assert [vf["iommuGroup"] for vf in card["vfs"]] == list(range(90, 106))
    assert [(mdev["parent"], mdev["type"]) for mdev in card["mdevs"]] == [
        ("0000:08:00.4", "nvidia-754"),
        ("0000:08:00.6", "nvidia-751"),
        ("0000:08:02.0", "nvidia-746"),
    ]
