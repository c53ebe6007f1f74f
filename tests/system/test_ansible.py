"""The collection, under the real Ansible. tests/system/cloud runs it against a host."""

import contextlib
import json
import shutil
import sys

import pytest
import yaml

from lab import hosts, manual, paths
from lab.agent import Agent, settings_of
from lab.nvidia.driver import Driver

pytestmark = pytest.mark.xdist_group("ansible")

CARD = "0000:17:00.0"
NOVA_CONF = """\
[DEFAULT]
transport_url = rabbit://nova:other-secret@bus
[placement]
auth_type = password
auth_url = http://127.0.0.1:1/v3
username = placement
password = pa$$s{{ word }}
[neutron]
username = neutron
"""
PRESETS = {
    "packages": ("nova-compute", "/etc/nova/nova.conf.d/gpu.conf"),
    "openstack-ansible": ("nova-compute", "/etc/nova/nova.conf.d/gpu.conf"),
    "kolla-ansible": ("kolla-nova_compute-container", "/etc/nova-gpu/gpu.conf"),
}


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    made = manual.Desk(tmp_path_factory.mktemp("ansible") / "desk", {}, {})
    made.run(manual.blocks("first-host-ansible")[0].splitlines()[1])
    return made


def test_ansible_lint_finds_nothing(desk):
    shutil.copytree(paths.PROJECT / "ansible", desk.folder / "copy")
    desk.run("cd copy; ANSIBLE_COLLECTIONS_PATH=~/.ansible/collections ansible-lint --nocolor")


@pytest.mark.parametrize("deployer", PRESETS)
def test_each_preset_gives_options_that_the_agent_reads(desk, tmp_path, deployer):
    presets = yaml.safe_load((paths.PROJECT / "ansible/roles/host/vars/main.yml").read_text())
    preset = presets["_node_agent_presets"][deployer] | {"nova_conf": str(tmp_path / "nova.conf")}
    (tmp_path / "nova.conf").write_text(NOVA_CONF)
    variables = yaml.safe_load(manual.blocks("first-host-ansible", "yaml")[0]) | {
        "node_agent_deployer": deployer,
        "node_agent_zone": "a$b",
        "node_agent_options": {"discovery": {"include": ["1234:1111", "1002:5046"]}},
        "_node_agent_preset": preset,
        "_node_agent_etc": str(tmp_path),
        "_node_agent_is_redhat": False,
    }
    steps = ("check", "options", "layout_file")
    tasks = [{"import_role": {"name": "c5c3.node_agent.host", "tasks_from": s}} for s in steps]
    # The play ends before its handlers, which would restart a service of this machine's.
    play = {"hosts": "localhost", "gather_facts": False, "tasks": [*tasks, {"meta": "end_play"}]}
    (tmp_path / "play.yml").write_text(json.dumps([play]))
    (tmp_path / "variables.json").write_text(json.dumps(variables))
    printed = desk.run(f"ansible-playbook --diff -e @{tmp_path}/variables.json {tmp_path}/play.yml")

    text = (tmp_path / "node-agent.conf").read_text()
    assert ("pa$$s{{ word }}" in text, "neutron" in text, "secret" in text) == (True, False, False)
    assert "pa$" not in printed
    settings = settings_of(tmp_path / "node-agent.conf", publishes=True)
    nova = settings.nova
    assert (nova.restart_command[-1], nova.managed_file) == PRESETS[deployer]
    assert (nova.zone, len(settings.discovery.include), settings.kubernetes.enabled) == (
        "a$b",
        2,
        False,
    )
    layout = yaml.safe_load((tmp_path / "layout.yaml").read_text())
    assert layout["layouts"] == {"main": variables["node_agent_layout"]}


def test_a_plan_and_a_layout_are_rolled_out_and_a_bad_one_stops_at_the_first_host(
    desk, placement, name, tmp_path
):
    """The hosts are built ones on this machine, each with a command of its own."""
    names, drivers = [f"{name}-a", f"{name}-b"], []
    with contextlib.ExitStack() as stack:
        for host in names:
            driver = stack.enter_context(
                Driver(hosts.empty_server(tmp_path / f"{host}-root"), None)
            )
            driver.add(CARD, "T4")
            drivers.append(driver)
            agent = Agent(tmp_path / host, host, driver.host.root, None, placement)
            layout = {"file": tmp_path / host / "layout.yaml", **driver.options}
            agent.configure(placement={"owner": "agent"}, layout=layout)
            agent.set_guests()
            # libvirt's test driver lists no cards, which `doctor` would take for an error.
            blind = '[ "$1" != doctor ] || export OS_LIBVIRT__ENABLED=false'
            desk.add_program(
                host, f'{blind}; exec {paths.NODE_AGENT} --config-file {agent.config} "$@"'
            )
        local = {"ansible_connection": "local", "ansible_python_interpreter": sys.executable}
        inventory = {"compute": {"hosts": dict.fromkeys(names), "vars": local}}
        (desk.folder / "inventory").write_text(yaml.safe_dump(inventory))

        def describe(**entry):
            variables = yaml.safe_load(manual.blocks("first-host-ansible", "yaml")[0]) | {
                "node_agent_layout": [entry],
                "node_agent_flavors": False,
                "ansible_become": False,
                "_node_agent_command": f"{desk.folder}/bin/{{{{ inventory_hostname }}}}",
                "_node_agent_etc": f"{tmp_path}/{{{{ inventory_hostname }}}}",
            }
            (desk.folder / "gpus.yml").write_text(yaml.safe_dump(variables))

        def types():
            return [list(driver.vgpus(CARD)) for driver in drivers]

        by_layout, _, _, by_plan = manual.blocks("reslicing")
        checking, applying = by_layout.splitlines()
        describe(vgpu="T4-4Q")
        assert ("Dry run" in desk.run(checking), types()) == (True, [[], []])
        desk.run(applying)
        assert types() == [["T4-4Q"], ["T4-4Q"]]
        desk.run(by_plan.replace("L40S-12Q", "T4-1Q").replace("L40S-24Q=0", "T4-4Q=0 --rest 0"))
        assert sorted(types()) == [["T4-1Q"], ["T4-4Q"]]

        describe(vpgu="T4-4Q")
        assert desk.attempt(applying).returncode == 2
        assert ["vpgu" in (tmp_path / host / "layout.yaml").read_text() for host in names] == [
            True,
            False,
        ]
