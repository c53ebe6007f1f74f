import subprocess

import pytest

from lab import paths
from lab.agent import settings_of
from node_agent.conf.loader import Configuration, Origin
from node_agent.model.errors import BadInput
from node_agent.model.pci import PciId

CLEAN = "# Geräte\n[discovery]\ninterval = 5\nexclude = 10de:20f1\n"


def load(tmp_path, content, **settings):
    path = tmp_path / "agent.conf"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return settings_of(path, **settings)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", " \t\n\n").rstrip().encode(),
        CLEAN.replace("10de:20f1", '"10DE:20F1,"').encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    conf = load(tmp_path, content)
    assert (conf.discovery.interval, conf.discovery.exclude) == (5, (PciId("10de", "20f1"),))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("[discovery]\n\ninterval = soon\n", "agent.conf:3: [discovery] interval"),
        ("[discovery]\ninterval = 0\n", "interval"),
        ("[discovery]\ninterval = nan\n", "interval"),
        ("[discovery]\ninclude = nvidia\n", "such as 10de:20b5"),
        ("[discovery]\nmodel_traits = 10de:2684=rtx\n", "CUSTOM_NVIDIA_RTX_4090"),
        ("[placement]\nowner = cyborg\n", "nova, agent"),
        ("[kubernetes]\napi_group = example.org\n", "kvm.cloud.sap"),
        ("[DEFAULT]\nhost = a/../b\n", "[DEFAULT] host"),
        ("[placement]\nownr = agent\n", "Did you mean [placement] owner?"),
        ("[placment]\nowner = agent\n", "Did you mean [placement] owner?"),
        ("[default]\nhost = hv1\n", "Did you mean [DEFAULT] host?"),
        ("host = hv1\n", "agent.conf:1"),
    ],
)
def test_a_wrong_option_is_named(cli, host, tmp_path, content, expected):
    (tmp_path / "agent.conf").write_text(content)
    done = cli("--config-file", tmp_path / "agent.conf", "discover", "--sysroot", host.root)
    assert done.status == 2
    assert expected in done.err


@pytest.mark.parametrize("line", ["password hunter2", "password = x$hunter2"])
def test_an_error_never_quotes_a_password(tmp_path, line):
    with pytest.raises(BadInput, match=r"agent\.conf:3") as caught:
        load(tmp_path, f"[placement]\nauth_type = password\n{line}\n", publishes=True)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "auth_type is not set"),
        ("[placement]\nauth_type = magic\n", "not a keystoneauth plugin"),
        ("[placement]\nauth_type = password\n", "auth_url"),
        ("[placement]\nenabled = no\n[kubernetes]\nkubeconfig = /absent\n", "/absent"),
    ],
)
def test_sync_says_which_credentials_it_lacks(cli, host, tmp_path, content, expected):
    (tmp_path / "agent.conf").write_text(f"[DEFAULT]\nstate_path = {tmp_path}/state\n{content}")
    done = cli("--config-file", tmp_path / "agent.conf", "sync", "--sysroot", host.root)
    assert done.status == 2
    assert expected in done.err
    assert not (tmp_path / "state").exists()


def test_an_option_of_another_release_is_only_a_warning(tmp_path, caplog):
    load(tmp_path, "[placement]\nenabled = no\n[teleport]\nrange = 1\n", publishes=True)
    assert "agent.conf:4 sets an option that this agent does not know" in caplog.text


def test_a_missing_file_is_an_error(cli, tmp_path):
    done = cli("--config-file", tmp_path / "absent.conf", "discover")
    assert done.status == 2
    assert "absent.conf" in done.err


def test_later_files_win_and_folders_come_last(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "a.conf").write_text("[discovery]\ninterval = 1\nvgpu_grace = 1\nsysroot = a\n")
    (tmp_path / "b.conf").write_text("[discovery]\ninterval = 2\nvgpu_grace = 2\n")
    (tmp_path / "d/1.conf").write_text("[discovery]\ninterval = 3\n")
    files = [str(tmp_path / "a.conf"), str(tmp_path / "b.conf")]
    found = Configuration(Origin(files, [str(tmp_path / "d")], sysroot="$x")).settings.discovery
    assert (found.interval, found.vgpu_grace, found.sysroot) == (3, 2, "$x")


def test_a_reload_takes_only_mutable_options(tmp_path, caplog):
    (path := tmp_path / "agent.conf").write_text("[DEFAULT]\nhost = one\n" + CLEAN)
    configuration = Configuration(Origin([str(path)]))
    before = configuration.settings
    path.write_text("[DEFAULT]\nhost = two\n[discovery]\ninterval = 7\n")
    configuration.reload()
    after = configuration.settings
    assert (after.host, after.discovery.interval, after.discovery.exclude) == ("one", 7, ())
    assert before.discovery.interval == 5
    assert "[DEFAULT] host has changed, but takes effect only at a restart" in caplog.text


def test_the_sample_is_up_to_date_and_loads(tmp_path):
    generator = paths.NODE_AGENT.with_name("oslo-config-generator")
    settings = paths.PROJECT / "etc/oslo-config-generator.conf"
    subprocess.run(
        [generator, "--config-file", settings, "--output-file", tmp_path / "sample"], check=True
    )
    sample = (paths.PROJECT / "etc/node-agent.conf.sample").read_text()
    assert (tmp_path / "sample").read_text() == sample, "it is stale: run `tox -e genconfig`"
    assert load(tmp_path, sample).placement.owner == "nova"
