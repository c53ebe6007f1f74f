import json

import pytest
import yaml

from lab.servers.scripted import kubeconfig_for
from lab.waiting import until
from node_agent.model.errors import BadInput

WHO = ("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})


@pytest.fixture
def document(kubernetes):
    return yaml.safe_load(kubernetes.kubeconfig.read_text())


@pytest.fixture
def user_of(api_of, tmp_path):
    def log_in(content):
        (tmp_path / "k").write_bytes(content if isinstance(content, bytes) else content.encode())
        reply = api_of(tmp_path / "k").request(*WHO, {"Content-Type": "application/json"})
        return reply.body["status"]["userInfo"]["username"]

    return log_in


@pytest.mark.parametrize(
    ("ending", "encoding"), [("\n", "ascii"), (" \r\n\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_a_token_file_reads_the_same_however_it_was_saved(
    document, user_of, tmp_path, ending, encoding
):
    user = document["users"][0]["user"]
    (tmp_path / "token").write_bytes((user.pop("token") + ending).encode(encoding))
    user["tokenFile"] = "token"
    assert user_of(yaml.safe_dump(document)) == "node-agent"


def test_a_kubeconfig_reads_the_same_however_it_was_saved(document, user_of):
    document["users"][0]["user"]["token"] += "\n"
    for content in (
        json.dumps(document, indent="\t"),
        json.dumps(document, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"),
        yaml.safe_dump(document).encode("utf-16"),
        yaml.safe_dump(document, default_flow_style=True),
    ):
        assert user_of(content) == "node-agent"


def test_a_kubeconfig_is_read_at_its_limits_and_refused_past_them(document, user_of):
    document["contexts"] += (
        {"name": f"c{number}", "context": {"cluster": "loopback", "user": "agent"}}
        for number in range(11_000)
    )
    text = json.dumps(document)
    assert user_of(text.ljust(1 << 20)) == "node-agent"
    assert user_of("# YAML\n" + text) == "node-agent"
    with pytest.raises(BadInput, match="larger than 1 MiB"):
        user_of(text.ljust((1 << 20) + 1))
    with pytest.raises(BadInput, match="more than 100,000 values"):
        user_of(json.dumps(document | {"x": [0] * 1000}))


DOUBLING = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)
)
HTTPS = {"server": "https://127.0.0.1:1"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "it is empty"),
        ("a: b\n\tc: d\n", "malformed at line 2"),
        ("[" * 51 + "]" * 51, "nested more than 50 deep"),
        ("[" * 100_000, "nested more than 50 deep|malformed"),
        (DOUBLING, "more than 100,000 values"),
        ("kind: Config\n", "it has no current-context"),
        (kubeconfig_for(HTTPS, {}) | {"current-context": "x"}, "exactly one context"),
        (kubeconfig_for({"x": 1}, {}), "has no server"),
        (kubeconfig_for({"server": "127.0.0.1:1"}, {}), "its server is wrong"),
        (kubeconfig_for(HTTPS, {"tokenFile": "absent"}), "its tokenFile cannot be read"),
        (kubeconfig_for(HTTPS, {"tokenFile": "/dev/null"}), "its tokenFile is empty"),
        (kubeconfig_for(HTTPS, {"token": "\u201cx\u201d"}), "curly quote"),
        (kubeconfig_for(HTTPS, {"client-key": "absent"}), "its client-key does not exist"),
        (kubeconfig_for(HTTPS | {"certificate-authority-data": "eA=="}, {}), "not valid PEM"),
    ],
    ids=range(14),
)
def test_what_is_wrong_with_a_kubeconfig_is_named(user_of, content, expected):
    with pytest.raises(BadInput, match=expected):
        user_of(content if isinstance(content, str) else json.dumps(content))


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo s3cr3t-token; echo s3cr3t-token >&2; exit 7", "has ended with status 7"),
        ("echo s3cr3t-token", "has printed no credentials"),
        (None, "cannot be run (No such file or directory)"),
    ],
)
def test_a_plugin_that_fails_is_named_and_not_quoted(document, agent, tmp_path, script, said):
    version, plugin = "client.authentication.k8s.io/v1", tmp_path / "plugin"

    def install(text):
        plugin.write_text(f"#!/bin/sh\n{text}\n")
        plugin.chmod(0o755)

    token = document["users"][0]["user"]["token"]
    document["users"][0]["user"] = {"exec": {"apiVersion": version, "command": str(plugin)}}
    (tmp_path / "k").write_text(yaml.safe_dump(document))
    agent.configure(kubernetes={"kubeconfig": tmp_path / "k"})
    if script:
        install(script)
    done = agent.command("--debug", "sync")
    assert (done.returncode, said in done.stderr, "s3cr3t" in done.stderr) == (3, True, False)
    with agent.running():
        until(lambda: said in agent.log())
        answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
        install(f"echo '{json.dumps(answer)}'")
        until(lambda: agent.api.call("POST", "/v1/sync").json["errors"] == [])
    assert "s3cr3t" not in agent.log()
