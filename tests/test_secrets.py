"""Whatever is spoilt, no secret reaches anything that the agent prints, logs or publishes."""

import base64
import json
import random
import tarfile

import pytest
import yaml

from lab.servers.base import unused_port
from lab.servers.scripted import Scripted, always, echo, kubeconfig_for, write_kubeconfig
from lab.waiting import until
from node_agent.service import list_opts

HALVES = ("Zq7xKw", "Vj4mPy")
SECRET = "".join(HALVES)
# A parser may cut a secret at any of these, so each half is searched for.
MIDDLES = ("", "/", "@", "#", "?", ":", " ", "'", '"', "$", "%", "\\", "\u201d", "\n ", "\x1b", "[")
ENCODED = base64.b64encode(f"user:{SECRET}".encode()).decode()
SERVERS = {
    **{f"echo {status}": echo(status) for status in (0, 400, 401, 404, 409, 500)},
    "page": always(200, b"<p>Welcome</p>", "text/html"),
}


def assert_clean(*texts):
    text = "\n".join(texts)
    assert [each for each in (*HALVES, ENCODED, "Traceback") if each in text] == [], text


def with_password(url, password=SECRET):
    return url.replace("://", f"://user:{password}@")


@pytest.fixture
def closed():
    return f"http://127.0.0.1:{unused_port()}"


@pytest.fixture
def attempt(cli, host, tmp_path, monkeypatch):
    """Run a command with debug logging on these options, and search all that it prints."""
    monkeypatch.chdir(tmp_path)

    def run(text, *command):
        (tmp_path / "agent.conf").write_text(
            f"[DEFAULT]\nstate_path = {tmp_path}/state\n[kubernetes]\nenabled = no\n"
            f"[placement]\nenabled = no\n{text}\n"
        )
        options = ("--debug", "--config-file", "agent.conf", "--sysroot", host.root)
        done = cli(*options, *(command or ("sync", "--dry-run")))
        assert_clean(done.out, done.err)
        assert done.status <= 3
        return done

    return run


def test_a_secret_that_strays_into_any_option(attempt, closed):
    chance = random.Random(1)
    login = f"enabled = yes\nauth_type = password\nauth_url = {closed}\npassword = {SECRET}\n"
    strays = (
        f"5\n password = {SECRET}",
        f"a,\n\ttoken={SECRET}",
        f"5\n {SECRET}",
        f"5 password = {SECRET}",
        f"5  # was {SECRET}",
        with_password(closed, "/".join(HALVES)),
        "${placement.password}",
    )
    for section, options in list_opts():
        for option in options:
            stray = chance.choice(strays[:3] if option.secret else strays)
            done = attempt(f"{login}[{section}]\n{option.dest} = {stray}")
            assert done.status == 2, (option.dest, stray)
            assert f"[{section}] {option.dest} is wrong" in done.err


def test_a_value_that_is_refused_is_not_quoted(attempt):
    chance, tried = random.Random(2), 0
    for section, options in list_opts():
        for option in options:
            value = chance.choice(("", "'", "\\", " ")).join(HALVES) + "!"
            try:
                option.type(value)
            except ValueError:
                tried += 1
                login = "enabled = yes\nauth_type = password\n"
                done = attempt(f"{login}[{section}]\n{option.dest} = {value}")
                assert f"{option.dest} is wrong" in done.err
    assert tried > 50


def places(url, secret, folder):
    """Return a configuration for each place that takes a credential, with `secret` in it."""
    address = with_password(url, secret)
    token = f"enabled = yes\nauth_type = admin_token\ntoken = {secret}\n"
    keystone = f"enabled = yes\nauth_url = {url}/v3\n"
    password = f"{keystone}auth_type = password\nuser_id = u\npassword = {secret}\n"
    (folder / "token").write_text(secret + "\n")
    https = url.replace("http", "https")
    kubeconfigs = {
        "server": (address, {"token": "t"}, {}),
        "proxy": (url, {"token": "t"}, {"proxy_url": address}),
        "token": (url, {"token": secret}, {}),
        "tokenFile": (url, {"tokenFile": "token"}, {}),
        "token as tokenFile": (url, {"tokenFile": secret}, {}),
        "basic": (url, {"username": "user", "password": secret}, {}),
        "key as path": (https, {"client-certificate": "token", "client-key": secret}, {}),
        "key": (https, {"client-certificate": "token", "client-key-data": secret}, {}),
    }
    return {
        "token": f"{token}endpoint = {url}",
        "endpoint": f"{token}token = t\nendpoint = {address}",
        "endpoint_override": f"{token}token = t\nendpoint = {url}\nendpoint_override = {address}",
        "password": password,
        "auth_url": f"{password}password = p\nauth_url = {address}/v3",
        "application credential": f"{keystone}auth_type = v3applicationcredential\n"
        f"application_credential_id = a\napplication_credential_secret = {secret}",
        "keyfile": f"{token}token = t\nendpoint = {https}\ncertfile = token\nkeyfile = {secret}",
        "dcgm_url": f"[health]\ndcgm_url = {address}/metrics?key={secret}",
        "libvirt": f"[libvirt]\nuri = {address.replace('http', 'qemu+tcp')}/system",
        **{
            f"kubeconfig {name}": "[kubernetes]\nenabled = yes\nkubeconfig = "
            + str(write_kubeconfig(folder / f"{number}.yaml", server, user, **cluster))
            for number, (name, (server, user, cluster)) in enumerate(kubeconfigs.items())
        },
    }


def test_a_credential_with_any_character_in_it(attempt, tmp_path):
    chance = random.Random(3)
    with Scripted(echo(400)) as server:
        for middle in MIDDLES:
            every = places(server.url, middle.join(HALVES), tmp_path)
            for name in chance.sample(sorted(every), 4):
                done = attempt(every[name], "doctor" if name == "dcgm_url" else "sync")
                assert done.status or "dcgm-exporter" in done.out + done.err, (name, middle)


@pytest.mark.parametrize("answer", [*SERVERS, "nothing"])
def test_a_server_that_is_spoilt(attempt, closed, tmp_path, answer):
    with Scripted(SERVERS.get(answer)) as server:
        every = places(server.url if answer in SERVERS else closed, SECRET, tmp_path)
        for name in random.Random(answer).sample(sorted(every), 9):
            done = attempt(every[name], "doctor" if name == "dcgm_url" else "sync")
            assert done.status or "dcgm-exporter" in done.out + done.err, name


def test_a_kubeconfig_that_is_spoilt_anywhere(attempt, closed, tmp_path):
    chance = random.Random(4)
    document = kubeconfig_for({"server": with_password(closed)}, {"token": SECRET})
    for _ in range(40):
        lines = chance.choice((yaml.safe_dump(document), json.dumps(document, indent=1)))
        lines = lines.split("\n")
        index = chance.randrange(len(lines))
        line = lines[index]
        lines[index] = chance.choice(
            (
                "",
                f"  {line}",
                line.replace(": ", " "),
                line.replace(": ", ": !!int "),
                line.replace(": ", ": *"),
                f"{line}\n        {SECRET}",
            )
        )
        (tmp_path / "k").write_text("\n".join(lines))
        assert attempt("[kubernetes]\nenabled = yes\nkubeconfig = k").status in (2, 3)


def test_the_service_logs_and_publishes_no_secret(cli, cloud, agent, mixed, name, tmp_path):
    nova = mixed.root / "etc/nova/nova.conf"
    nova.parent.mkdir(parents=True, exist_ok=True)
    nova.write_text(f"[placement]\npassword = {SECRET}\n")

    def message():
        return cloud.conditions(name).get("GPUPlacementSynced", {}).get("message", "")

    with Scripted(echo(400)) as server:
        address = with_password(server.url)
        agent.configure(
            DEFAULT={"debug": True, "default_log_levels": "keystoneauth=DEBUG,urllib3=DEBUG"},
            placement={"endpoint": address, "token": SECRET},
            health={"dcgm_url": f"{address}/metrics?key={SECRET}"},
            nova={"config_files": nova},
        )
        with agent.running():
            until(lambda: "with 400: ***" in message().replace("Basic ", ""))
            published = [cloud.kubernetes.hypervisor(name), cloud.events(name)]
            answers = [agent.api.call("GET", path) for path in ("/metrics", "/v1/gpus")]
            assert [each.status for each in answers] == [200, 200]
            answers += [agent.api.call("GET", "/readyz"), agent.api.call("POST", "/v1/sync", {})]
            commands = [
                cli("--debug", "--config-file", agent.config, *command)
                for command in (("doctor",), ("discover",), ("capture", tmp_path / "host.tar.gz"))
            ]
            agent.configure(placement={"timeout": f"5\n password = {SECRET}"})
            agent.hang_up()
            until(lambda: "the indented line" in agent.log())
    with tarfile.open(tmp_path / "host.tar.gz") as capture:
        captured = [capture.extractfile(each).read() for each in capture if each.isfile()]
    stored = [each.read_bytes() for each in agent.state_path.iterdir() if each.is_file()]
    assert_clean(
        agent.log(),
        json.dumps(published),
        *(each.text for each in answers),
        *(each.out + each.err for each in commands),
        *(each.decode("latin-1") for each in captured + stored),
    )
