import contextlib
import json
import resource
import socket
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from lab import faults, guests, mdev_driver
from lab.servers.base import unused_port
from lab.waiting import until

ONE = "0000:b1:00.0"


@pytest.fixture
def api(cloud, agent, mixed, name):
    agent.set_guests()
    with mdev_driver.running(mixed), agent.running():
        cloud.wait_until_synced(name)
        yield agent.api


@pytest.fixture
def tls(agent, tmp_path):
    """Enable TLS. The server's certificate is also the clients' CA; a stranger has another."""
    for who in ("own", "stranger"):
        request = f"openssl req -x509 -noenc -newkey rsa:2048 -keyout {who}.key -out {who}.crt"
        names = f"-subj /CN={who} -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(f"{request} {names}".split(), cwd=tmp_path, check=True, capture_output=True)
    files = {"tls_cert_file": "own.crt", "tls_key_file": "own.key", "tls_client_ca_file": "own.crt"}
    address = f"127.0.0.1:{unused_port()}"
    agent.configure(api={"listen": address, **{name: tmp_path / v for name, v in files.items()}})
    return f"https://{address}"


def test_it_answers_as_the_commands_do(api, agent, placement, name):
    assert stat.S_IMODE(api.path.stat().st_mode) == 0o660
    assert api.call("PUT", f"/v1/fences/{ONE}", {"reason": "fan"}).json["fence"]["effective"]
    assert api.call("GET", "/v1/gpus").json == agent.json("discover")
    assert api.call("GET", "/v1/findings").json["findings"] == agent.findings()
    assert [each["reason"] for each in api.call("GET", "/v1/fences").json["fences"]] == ["fan"]
    assert [each["reason"] for each in api.call("GET", "/v1/gpus").json["gpu"]["fences"]] == ["fan"]
    assert api.call("DELETE", f"/v1/fences/{ONE}?force=true").status == 200
    agent.set_guests(guests.domain("g", ONE))
    assert api.call("POST", "/v1/preflight").json == json.loads(
        agent.command("preflight", "--format", "json").stdout
    )
    refusal = api.call("POST", "/v1/decommission")
    assert (refusal.status, refusal.json["reason"], refusal.json["changes"]) == (
        409,
        "GuestsHoldGpus",
        [],
    )


def test_a_read_answers_from_the_current_snapshot(api, placement):
    time.sleep(1.5)  # The check for drift follows the first pass.
    before = api.metric("scan_duration_seconds_count"), len(placement.agent_requests())
    for path in ("gpus", "fences", "findings") * 20:
        assert api.call("GET", f"/v1/{path}").status == 200
    assert (api.metric("scan_duration_seconds_count"), len(placement.agent_requests())) == before


def test_bad_requests_get_a_stable_code_and_change_nothing(api, placement):
    writes = placement.agent_writes()
    for method, path, body, status, reason in (
        ("POST", "/v1/decommission", b"{", 400, "BadJson"),
        ("POST", "/v1/decommission", b"[" * 60000, 400, "BadJson"),
        ("POST", "/v1/decommission", {"dry_run": True}, 400, "UnknownField"),
        ("POST", "/v1/decommission?dryRun=true", None, 400, "UnknownField"),
        ("POST", "/v1/decommission", {"dryRun": "yes"}, 400, "BadField"),
        ("POST", "/v1/decommission", b" " * (4 << 20), 413, "RequestTooLarge"),
        ("GET", "/healthz?" + "x" * 20000, None, 414, "RequestTooLarge"),
        ("GET", "/v1/decommission", None, 405, "MethodNotAllowed"),
        ("PUT", f"/v1/fences/{ONE}", None, 400, "MissingField"),
        ("PUT", "/v1/fences/gpu0", {"reason": "x"}, 400, "BadAddress"),
        ("PUT", "/v1/fences/0000:02:00.0", {"reason": "x"}, 404, "NoSuchGpu"),
        ("POST", "/v1/preflight", {"host": "../x"}, 404, "NoSuchHost"),
        ("GET", "/v2", None, 404, "NotFound"),
    ):
        answer = api.call(method, path, body)
        assert (answer.status, answer.json["reason"]) == (status, reason), path
    assert placement.agent_writes() == writes


def test_concurrent_operations_do_not_interleave(proxy, api, cloud, placement, name):
    deleting = []
    proxy.before = lambda method, _: deleting.append(True) if method == "DELETE" else None
    with ThreadPoolExecutor() as pool:
        leaving = pool.submit(api.call, "POST", "/v1/decommission")
        until(lambda: deleting, pause=0.001)
        joining = pool.submit(api.call, "POST", "/v1/onboard")
        assert api.call("GET", "/healthz").status == 200
    assert (leaving.result().status, joining.result().json["passed"]) == (200, True)
    assert len(placement.names(name)) == 3
    until(lambda: "GPUDecommissioned" not in cloud.conditions(name))


def test_tcp_needs_a_client_certificate_except_for_the_probes(agent, tls, tmp_path):
    def get(url, who=None):
        pair = who and (tmp_path / f"{who}.crt", tmp_path / f"{who}.key")
        with requests.Session() as session:
            session.trust_env = False
            return session.get(url, cert=pair, verify=tmp_path / "own.crt", timeout=5).status_code

    plain = f"127.0.0.1:{unused_port()}"
    agent.configure(api={"metrics_listen": plain})
    with agent.running(), socket.create_connection(("127.0.0.1", int(tls.rpartition(":")[2]))):
        assert get(f"{tls}/v1/gpus", "own") == 200
        for who in (None, "stranger"):
            with pytest.raises(requests.ConnectionError):
                get(f"{tls}/v1/gpus", who)
        paths = ("metrics", "healthz", "readyz", "v1/gpus", "openapi.json")
        assert [get(f"http://{plain}/{path}") for path in paths] == [200, 200, 200, 404, 404]
    agent.configure(api={"tls_client_ca_file": None})
    done = agent.command("run")
    assert (done.returncode, "tls_client_ca_file" in done.stderr) == (2, True)


def test_another_agent_does_not_take_the_socket(api, agent, tmp_path):
    agent.configure(api={"socket": api.path}, DEFAULT={"state_path": tmp_path / "other"})
    assert "another process serves there" in agent.command("run").stderr
    assert api.call("GET", "/healthz").status == 200


@pytest.mark.slow
def test_schemathesis_finds_nothing(tls, api, agent, tmp_path):
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{tls}/openapi.json"),
        *("--request-cert=own.crt", "--request-cert-key=own.key", "--tls-verify=own.crt"),
        *("--checks=all", "--seed=1", "--max-examples=8", "--generation-database=none"),
        *("--phases=examples,coverage,fuzzing", "--suppress-health-check=all"),
    ]
    done = subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    assert "Traceback" not in agent.log()


def test_idle_clients_stop_neither_a_fence_nor_an_answer(cloud, agent, mixed, name):
    port = unused_port()
    agent.configure(api={"metrics_listen": f"127.0.0.1:{port}"}, health={"interval": 0.2})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with agent.running(), contextlib.ExitStack() as clients:
        cloud.wait_until_synced(name)
        resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, (400, 400))
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        clients.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(600):
            clients.enter_context(socket.create_connection(("127.0.0.1", port), timeout=20))
        assert requests.get(f"http://127.0.0.1:{port}/metrics", timeout=8).ok
        faults.log_xid(mixed, ONE, 79)
        until(lambda: cloud.fences(name).get(ONE, {}).get("effective"), 8)
    assert "Too many open files" not in agent.log()
