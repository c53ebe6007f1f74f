"""Commands ask the running service, and work alone where there is none that answers."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from inotify_simple import INotify, flags

from lab import mdev_driver
from lab.waiting import until

ONE, TWO = "0000:b1:00.0", "0000:ca:00.0"
COMMANDS = (
    ("fence", ONE, "--reason", "fan"),
    ("fence", "0000:02:00.0", "--reason", "fan"),
    ("forget", ONE),
    ("sync",),
    ("unfence", ONE),
    ("unfence", ONE),
)


@pytest.fixture
def offered(placement, name):
    return lambda: len(placement.candidates(name, "CUSTOM_PCI_10DE_20F1:1"))


@pytest.fixture
def service(cloud, agent, name):
    with agent.running() as process:
        cloud.wait_until_synced(name)
        yield process


def test_a_second_run_is_refused_and_names_the_first(service, agent):
    agent.configure(api={"enabled": False})
    done = agent.command("run")
    assert (done.returncode, f"pid {service.pid} " in done.stderr) == (1, True)
    assert agent.api.call("GET", "/healthz").status == 200


def test_a_service_that_was_killed_keeps_nothing_from_starting(service, agent, offered):
    service.kill()
    service.wait()
    assert (agent.command("fence", ONE, "--reason", "fan").stderr, offered()) == ("", 1)
    with agent.running():
        until(lambda: agent.api.call("GET", "/readyz").status == 200)


def test_the_result_is_the_same_with_and_without_the_service(cloud, agent, name):
    def outcome(command):
        done = agent.command(*command, "--format", "json")
        document = json.loads(done.stdout or "{}")
        changes = [each for each in document.pop("changes", ()) if each["system"] == "placement"]
        (document.get("fence") or {}).pop("since", None)
        return done.returncode, done.stderr, changes, document

    agent.json("sync")
    alone = list(map(outcome, COMMANDS))
    with agent.running():
        until(lambda: agent.api.call("GET", "/readyz").status == 200)
        # Only the service can reach Placement now.
        agent.configure(placement={"auth_type": None})
        assert list(map(outcome, COMMANDS)) == alone
    assert [each[0] for each in alone] == [0, 2, 1, 0, 0, 1]
    assert agent.log().count("API: ") == len(COMMANDS)


@pytest.mark.slow
def test_a_command_does_the_work_itself_when_the_service_hangs(service, agent, offered):
    time.sleep(1.5)  # It must not be stopped in the middle of its check for drift.
    service.send_signal(signal.SIGSTOP)
    try:
        done = agent.command("fence", ONE, "--reason", "fan")
        assert (done.returncode, f"(pid {service.pid}) hangs" in done.stderr) == (0, True)
        assert offered() == 1
    finally:
        service.send_signal(signal.SIGCONT)
    until(lambda: agent.api.metric("gpu_fenced", pci_address=ONE))
    assert "API: " not in agent.log()


@pytest.mark.slow
def test_a_command_gives_up_on_a_service_that_hangs_after_taking_it(proxy, service, agent):
    proxy.before = lambda method, _: (
        os.kill(service.pid, signal.SIGSTOP) if method == "PUT" else None
    )
    try:
        done = agent.command("fence", ONE, "--reason", "fan")
    finally:
        proxy.before = lambda *_: None
        service.send_signal(signal.SIGCONT)
    assert (done.returncode, "stopped answering" in done.stderr) == (3, True)


def test_commands_work_beside_a_service_without_an_api(cloud, agent, offered, name):
    agent.configure(api={"enabled": False})
    with agent.running():
        cloud.wait_until_synced(name)
        with ThreadPoolExecutor() as pool:
            done = list(
                pool.map(lambda gpu: agent.command("fence", gpu, "--reason", "x"), (ONE, TWO))
            )
        assert ([(each.returncode, each.stderr) for each in done], offered()) == ([(0, "")] * 2, 0)


def test_a_command_for_another_sysroot_is_not_sent_to_the_service(service, agent, host, offered):
    done = agent.command("fence", ONE, "--reason", "fan", "--sysroot", host.root)
    assert (done.returncode, "belongs to the sysroot" in done.stderr, offered()) == (1, True, 2)


@pytest.mark.parametrize(
    "command",
    [
        ("discover",),
        ("doctor",),
        ("sync",),
        ("topology", "--pick", 1),
        ("onboard",),
        ("decommission",),
        ("fence", ONE, "--reason", "x"),
        ("preflight",),
    ],
    ids=lambda each: each[0],
)
def test_a_command_scans_the_host_once(cli, agent, mixed, command):
    agent.set_guests()
    agent.configure(health={"interval": 60})  # For so long, a task reads only its own card again.
    # The disk's class is read once by every scan of the bus, and by nothing else.
    with INotify() as opened, mdev_driver.running(mixed):
        opened.add_watch(mixed.path("0000:03:00.0") / "class", flags.OPEN | flags.CLOSE_NOWRITE)
        done = cli("--config-file", agent.config, *command)
        assert done.status == 0 or "LIBVIRT_DIFFERS" in done.out, done.err
        assert sum(bool(each.mask & flags.OPEN) for each in opened.read(0)) == 1


def test_a_feature_that_is_off_is_not_imported(agent):
    program = (
        "import sys; from node_agent.service import main; main(sys.argv[1:]);"
        "print(*sys.modules, file=sys.stderr)"
    )
    command = [sys.executable, "-c", program, "--config-file", agent.config, "sync", "--dry-run"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    for name in ("fabric", "kubelet", "koordinator", "vfio"):
        package = f"node_agent.features.{name}"
        assert {each for each in loaded if each.startswith(package)} == {
            package,
            f"{package}.settings",
        }
