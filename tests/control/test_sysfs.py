import pytest

from node_agent.control.sysfs import Machine
from node_agent.model.errors import Refused


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("Permission denied", "NotPermitted"),
        ("Read-only file system", "NotPermitted"),
        ("No such device", "DeviceRefused"),
    ],
)
def test_a_write_from_a_child_process_keeps_the_kernels_error(tmp_path, monkeypatch, words, reason):
    # Root may write to any ordinary file, so a stand-in for tee gives the kernel's answer.
    (tmp_path / "tee").write_text(f'#!/bin/sh\necho "tee: $2: {words}" >&2\nexit 1\n')
    (tmp_path / "tee").chmod(0o755)
    (tmp_path / "unbind").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refused, match=words) as caught:
        Machine(str(tmp_path), 5).write_in_subprocess("unbind", "0000:17:00.0")
    assert caught.value.reason == reason
