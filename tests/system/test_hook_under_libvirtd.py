"""The generated hook, run by a real libvirtd. The guests' GPUs exist only in the built host."""

import contextlib

import libvirt
import pytest

from lab import guests
from lab.agent import Agent
from lab.fabric.boards import Hgx
from lab.servers.libvirtd import HookedLibvirtd


def test_libvirtd_runs_the_hook_and_shows_its_refusal(host, tmp_path):
    board = Hgx(host, tmp_path / "board")
    agent = Agent(tmp_path / "agent", "hv", host.root, None, None)
    agent.configure(fabric=board.settings)
    script = agent.json("generate", "hook")["text"]
    with HookedLibvirtd(script) as daemon, contextlib.closing(daemon.connect()) as connection:
        agent.configure(libvirt={"uri": daemon.socket_uri})

        def start(name, *gpus):
            return connection.createXML(guests.domain(name, *gpus, kind="qemu"))

        with pytest.raises(libvirt.libvirtError, match="is no NVSwitch partition"):
            start("odd", board.addresses[1], board.addresses[2])
        # It gets past the hook, and then libvirt finds no such device.
        with pytest.raises(libvirt.libvirtError) as failure:
            start("whole", *board.gpus(3))
        assert "Hook script" not in str(failure.value)
        assert board.changes == ["-a 3", "-d 3"]
        board.set(running=False)
        start("plain").destroy()
