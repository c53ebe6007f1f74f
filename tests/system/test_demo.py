import subprocess
import sys

from lab import paths


def demo(*arguments):
    command = [sys.executable, "-m", "lab.demo", *arguments]
    done = subprocess.run(command, cwd=paths.PROJECT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split("Plugging in")


def test_the_demo_shows_both_servers_a_new_gpu_a_fence_two_drains_a_layout_and_a_rollout():
    before, after = demo()
    assert "hv-demo_pci_0000_17_00_4" in before
    assert "instance-00000002 (shut off)" in before
    assert "H100" not in before
    assert "=False" not in before + after
    assert "CUSTOM_PCI_10DE_2331=1" in after
    assert after.index("H100: none") < after.index("H100: hv-demo_0000:E3:00.0")
    assert after.index("There is a place for 2 guests") < after.index("so 1 short")
    assert "one vGPU: hv-bare_pci_0000_17_00_4" in after
    assert after.count("host: create vGPU 0000:17:00.0 A2-4Q") == 8
    assert after.index("project studio") < after.index("Next step:  reset")
    assert after.index("has passed its checks") < after.index("node-agent history")
    assert "Wave 1: " in after.rpartition("==> node-agent rollout")[2]


def test_the_demo_runs_on_a_capture():
    before, after = demo("--sysroot", "tests/data/capture-v1.tar.gz")
    assert "CUSTOM_NVIDIA_L40S" in before
    assert "CUSTOM_PCI_10DE_2331=1" in after
