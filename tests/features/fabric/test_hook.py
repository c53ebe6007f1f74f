import subprocess

import pytest

from lab import guests, hosts
from node_agent.features.fabric import hook_script


def test_the_hook_serves_a_guest_and_protects_it_from_others(bench):
    board, mine = bench.board, bench.guest("mine", 1)
    bench.agent.configure(libvirt={"uri": "test:///nowhere"})
    assert [bench.hook("prepare", mine).status for _ in range(2)] == [0, 0]
    odd = guests.domain("odd", board.addresses[5], board.addresses[6])
    for other, cause in (
        (bench.guest("twin", 1), "in use by the guest mine"),
        (bench.guest("part", 3), "overlaps partition 1"),
        (
            odd,
            f"no NVLink. The nearest of that size: {','.join(board.gpus(5))}",
        ),
    ):
        refused = bench.hook("prepare", other)
        assert (refused.status, cause in refused.err) == (1, True), refused.err
        assert bench.hook("release", other).status == 0
    assert board.changes == ["-a 1"]
    board.set(running=False)
    assert bench.hook("stopped", mine).status == 3
    board.restart()
    bench.json("recover")
    assert board.changes[-1] == "--set-activated-list"


def test_the_hook_releases_after_a_lost_state_and_leaves_what_others_activated(bench):
    subprocess.run([bench.board.program, "-a", "1"], check=True)
    assert bench.hook("release", bench.guest("g", 1)).status == 0
    subprocess.run([bench.board.program, "-a", "2"], check=True)
    for operation in ("prepare", "release"):
        assert bench.hook(operation, bench.guest("g", 2)).status == 0
    assert bench.board.active == {2}


@pytest.mark.parametrize("board_is", ["unknown", "known", "short of a GPU"])
def test_the_hook_leaves_other_guests_alone(bench, board_is):
    hosts.add_t4(bench.board.host, "0000:3b:00.0")
    if board_is != "unknown":
        bench.partitions()
    if board_is == "short of a GPU":
        bench.board.host.remove(bench.board.addresses[8])
    bench.board.set(running=False, calls=[])
    others = [guests.domain("g", *each) for each in ((), ["0000:3b:00.0"], [hosts.MDEV])]
    assert {bench.hook("prepare", each).status for each in others} == {0}
    assert bench.hook("reconnect", bench.guest("g", 1)).status == 0
    bench.agent.config.write_text("broken")
    assert bench.hook("prepare", guests.domain("g", "0000:fe:00.0")).status == 0
    with bench.board.state() as state:
        assert state["calls"] == []


def test_the_script_starts_the_agent_only_for_a_guest_that_may_need_it(bench, tmp_path):
    host, nic, gpu = bench.board.host, "0000:02:00.0", bench.board.addresses[1]
    vf = hosts.add_l40s(host, "0000:26:00.0")[0]
    script = hook_script.render(["echo"], str(tmp_path / "absent.sock"), str(host.devices))
    raw = "<qemu:commandline><qemu:arg value='vfio-pci,host=53:00.0'/></qemu:commandline></domain>"

    def starts_agent(xml):
        command = ["sh", "-c", script, "hook", "g", "prepare"]
        return bool(subprocess.run(command, input=xml, capture_output=True, text=True).stdout)

    needless = [guests.domain("g", *each) for each in ([], [nic], [vf], [hosts.MDEV, nic, vf])]
    assert list(map(starts_agent, needless)) == [False] * 4
    needing = [
        guests.domain("g", *each) for each in ([gpu], [nic, gpu], [gpu, vf], ["0000:fe:00.0"])
    ]
    needing += [needless[1].replace("</domain>", raw), needless[1].replace("0x2", "2")]
    needing += [
        guests.domain("g", gpu, nic).replace("'", '"'),
        needless[1].replace("<address", "<x"),
    ]
    assert list(map(starts_agent, needing)) == [True] * 8
