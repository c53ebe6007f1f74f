import pytest

from lab import paths
from lab.agent import settings_of
from node_agent.conf import credentials, loader, mistakes
from node_agent.conf.ini import parse
from node_agent.model.errors import BadInput
from node_agent.service import list_opts

LOGIN = "[placement]\nauth_type = password\nauth_url = http://127.0.0.1:1/v3\nusername = u\n"
UNUSED = {
    "connect_retries": 3,
    "connect_retry_delay": 1,
    "status_code_retries": 3,
    "status_code_retry_delay": 1,
    "retriable_status_codes": 502,
    "version": 1,
    "min_version": 1,
    "max_version": 2,
    "service_type": "other",
    "collect_timing": True,
    "split_loggers": True,
}


@pytest.fixture
def load(tmp_path):
    def settings(text):
        (tmp_path / "agent.conf").write_text(text)
        return settings_of(tmp_path / "agent.conf", publishes=True)

    return settings


def test_a_comment_after_any_options_value_is_refused(load):
    options = [(section, each) for section, listed in list_opts() for each in listed]
    assert len(options) > 80
    for section, option in options:
        if not option.secret:
            expected = rf"conf:6: \[{section}\] {option.dest} is wrong: the comment"
            with pytest.raises(BadInput, match=expected):
                load(f"{LOGIN}[{section}]\n{option.dest} = nvidia-232  # T4-4Q\n")


@pytest.mark.parametrize("value", ["a ; b", "a\t#b", "a# b", "# b", '"a" # "b"', "a,\n # b"])
def test_the_forms_of_a_comment(value):
    with pytest.raises(BadInput, match="line of its own"):
        mistakes.check(*parse("f", f"[placement]\nmdev_types = {value}\n"))


def test_what_only_looks_like_a_mistake_keeps_working(load):
    settings = load(
        f"{LOGIN}password = a #b ;c\nroot_provider = 'rack #1'\nmdev_types =\n  a#1,\n  b\n"
    )
    assert settings.placement_login().session.auth._password == "a #b ;c"
    assert (settings.root_provider, settings.placement.mdev_types) == ("rack #1", ("a#1", "b"))
    load(f"{LOGIN}[DEFAULT]\ndefault_log_levels = a=WARN,\n  keystonemiddleware.auth_token=WARN\n")
    text = "[placement]\nauth_type = admin_token\nendpoint = http://127.0.0.1:1\ntoken = a #b\n"
    assert load(text).placement_login().session.get_token() == "a #b"


def test_a_secret_from_the_environment_may_end_in_a_newline(load, monkeypatch):
    monkeypatch.setenv("OS_PLACEMENT__PASSWORD", "word \n")
    assert load(LOGIN).placement_login().session.auth._password == "word "


def test_every_secret_of_every_keystoneauth_plugin_is_known_as_one():
    from keystoneauth1 import loading

    plugins = loading.get_available_plugin_loaders().values()
    secret = {each.dest for plugin in plugins for each in plugin.get_options() if each.secret}
    assert "password" in secret
    assert [name for name in secret if not credentials.is_secret(name)] == []


def test_an_option_without_effect_is_not_in_the_sample_and_is_warned_of(load, caplog):
    load(f"{LOGIN}service_type = placement\n")
    assert "no effect" not in caplog.text
    lines = "".join(f"{name} = {value}\n" for name, value in UNUSED.items())
    login = load(f"{LOGIN}region_name = One\n{lines}").placement_login()
    assert login.catalog.region_name == "One"
    sample = (paths.PROJECT / "etc/node-agent.conf.sample").read_text()
    section = sample.partition("\n[placement]")[2].partition("\n[")[0]
    assert "#cafile =" in section
    for name in UNUSED:
        assert f"[placement] {name} has no effect" in caplog.text
        assert f"#{name} =" not in section


@pytest.mark.parametrize("line", ["valid_interfaces = internl", "timeout = nan", "timeout = inf"])
def test_a_wrong_option_of_keystoneauths_is_named(load, line):
    with pytest.raises(BadInput, match=line.split()[0]):
        load(f"{LOGIN}{line}\n").placement_login()


def test_a_file_is_read_at_its_limit_and_refused_past_it(load):
    text = (LOGIN + "owner=agent\n" * 21_000).ljust(loader.MAX_BYTES, "\n")
    assert load(text).placement.owner == "agent"
    with pytest.raises(BadInput, match="larger than 256 KiB"):
        load(text + "\n")
