import subprocess
import sys

from lab import paths


def demo(*arguments):
    command = [sys.executable, "-m", "lab.demo", *arguments]
    done = subprocess.run(command, cwd=paths.PROJECT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split("Plugging in")


def test_the_demo_shows_both_servers_before_and_after_a_new_gpu():
    before, after = demo()
    assert "hv-demo_pci_0000_17_00_4" in before
    assert "instance-00000002 (shut off)" in before
    assert "H100" not in before
    assert "=False" not in before + after
    assert "CUSTOM_PCI_10DE_2331=1" in after


def test_the_demo_runs_on_a_capture():
    before, after = demo("--sysroot", "tests/data/capture-v1.tar.gz")
    assert "CUSTOM_NVIDIA_L40S" in before
    assert "CUSTOM_PCI_10DE_2331=1" in after
