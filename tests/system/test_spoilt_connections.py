"""The whole program against slow and oversized answers, and on the packaged Python."""

import json
import os
import subprocess
import sys
import time

import pytest

from lab import paths, processes
from lab.agent import Agent
from lab.servers.scripted import Scripted, Trickling, always, write_kubeconfig
from lab.servers.site_ca import SiteCa, SiteServer
from lab.waiting import until
from node_agent.clients import replies

pytestmark = pytest.mark.usefixtures("real_program")


def agent_of(url, mixed, folder, **cluster):
    """Return an agent that finds both Kubernetes and Placement at `url`."""
    agent = Agent(folder, "hv", mixed.root, None, None)
    kubeconfig = write_kubeconfig(folder / "kubeconfig", url, {"token": "t"}, **cluster)
    login = {"auth_type": "admin_token", "token": "t", "endpoint": url}
    agent.configure(
        kubernetes={"enabled": True, "kubeconfig": kubeconfig},
        placement={"enabled": True, "owner": "agent", **login},
    )
    return agent


@pytest.mark.parametrize("part", ["headers", "body", "handshake"])
def test_servers_that_send_a_byte_a_second_hold_no_command_past_30_s(mixed, tmp_path, part):
    with Trickling(part, pause=1, seconds=100) as slow:
        agent = agent_of(slow.url, mixed, tmp_path)
        login = {"auth_type": "password", "auth_url": f"{slow.url}/v3", "user_id": "u"}
        agent.configure(placement=login | {"password": "p", "token": None, "endpoint": None})
        began = time.monotonic()
        done = agent.command("sync")
    assert time.monotonic() - began < 30
    assert (done.returncode, done.stderr.count("it timed out")) == (3, 2)


def costliest_answer():
    """Return JSON at both limits: one-key objects, and a string of four bytes a character."""
    objects = [{f"k{number}": {}} for number in range(replies.MAX_JSON_VALUES // 4 - 2)]
    start = json.dumps({"a": objects, "b": "\U0001f600"}, ensure_ascii=False).encode()[:-2]
    return start.ljust(replies.MAX_JSON_BYTES - 2, b"x") + b'"}'


@pytest.mark.parametrize("status", [200, 500])
def test_the_service_reads_answers_at_the_limit_within_the_units_memory(mixed, tmp_path, status):
    with Scripted(always(status, costliest_answer())) as flood:
        agent = agent_of(flood.url, mixed, tmp_path)
        with agent.running():
            until(lambda: agent.log().count("cannot be reached") >= 2)
            time.sleep(10)
            assert processes.peak_mib(agent.pid) < 192


@pytest.mark.parametrize("trust", ["named", "store"])
def test_a_sites_ca_works_on_the_packaged_python(mixed, tmp_path, trust):
    authority = SiteCa(tmp_path)
    env = {"PYTHONPATH": str(paths.PROJECT), "PATH": os.environ["PATH"]}
    with SiteServer(authority, always(418, b"{}")) as site:
        named = {"certificate_authority": tmp_path / "root.crt"} if trust == "named" else {}
        agent = agent_of(site.url, mixed, tmp_path / "agent", **named)
        agent.configure(placement={"cafile": named.get("certificate_authority")})
        if not named:
            env["SSL_CERT_DIR"] = str(tmp_path / "store")
        for python in (paths.RUNTIME / "bin/python", sys.executable):
            command = [python, "-B", "-m", "node_agent", "--config-file", agent.config, "sync"]
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            assert done.stderr.count("with 418") == 2, done.stderr
