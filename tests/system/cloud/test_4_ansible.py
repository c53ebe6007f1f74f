"""The first host starts again without an agent or Kubernetes, by the Ansible guide's commands."""

import json
import re

import pytest
import yaml

from lab import manual, paths
from lab.realcloud import compute
from lab.realcloud.cloud import LARGE_VGPU_FLAVOR, VF_FLAVOR

pytestmark = pytest.mark.cloud

VF_CARD = {"id": "8086:10c9", "vfs": 2}
LAYOUT = [{"id": "1234:1111", "passthrough": True}, {"id": "1002:5046", "vgpu": "LAB-2Q"}, VF_CARD]


@pytest.fixture(scope="module")
def desk(real_cloud, tmp_path_factory):
    host = real_cloud.hosts[0]
    env = real_cloud.client_env | {"ANSIBLE_PIPELINING": 1, "ANSIBLE_TIMEOUT": 120}
    made = manual.Desk(tmp_path_factory.mktemp("ansible") / "desk", env, {})
    (made.folder / "key").touch(0o600)
    (made.folder / "key").write_text(host.output("cat /root/.ssh/id_ed25519") + "\n")
    login = {
        "ansible_host": "127.0.0.1",
        "ansible_port": host.serves[compute.SSH_PORT],
        "ansible_user": "root",
        "ansible_ssh_private_key_file": str(made.folder / "key"),
        "ansible_ssh_common_args": f"-o UserKnownHostsFile={made.folder}/known_hosts "
        "-o StrictHostKeyChecking=accept-new",
        "ansible_python_interpreter": f"{paths.NOVA}/bin/python",
    }
    (made.folder / "inventory").write_text(
        yaml.safe_dump({"compute": {"hosts": {host.name: login}}})
    )
    describe(real_cloud, made, LAYOUT)
    return made


def describe(cloud, desk, layout):
    """Write the guide's file, with the lab's cards and the timeouts of an emulated host."""
    lab = cloud.agent_settings()
    options = {name: lab[name] for name in ("discovery", "health", "libvirt")}
    options |= {"placement": {"timeout": 60}, "nova": {"restart_timeout": 600}}
    variables = yaml.safe_load(manual.blocks("first-host-ansible", "yaml")[0]) | {
        "node_agent_nova_version": lab["nova"]["version"],
        "node_agent_layout": layout,
        "node_agent_options": options,
        "node_agent_flavor_arguments": ["--vcpus=1", "--ram=64", "--disk=1"],
    }
    (desk.folder / "gpus.yml").write_text(yaml.safe_dump(variables))


def changes(printed):
    (count,) = re.findall(r"^hv1 +: ok=\d+ +changed=(\d+)", printed, re.M)
    return int(count)


def test_three_commands_take_a_host_from_nothing_to_a_flavor_that_boots(real_cloud, desk):
    host, servers = real_cloud.hosts[0], real_cloud.servers
    host.remove_agent()
    host.wait_for_nova()
    real_cloud.shell(f"openstack flavor delete {VF_FLAVOR}")
    installing, aliasing, reporting = manual.blocks("first-host-ansible")
    package, collection, playbook = installing.splitlines()
    # `./run` would first check this machine's packages, which the test run has just done.
    building = package.replace("./run ", f"{paths.LAB}/venv/bin/python -m lab.")
    desk.run(f"cd {paths.PROJECT}; {building} --output {desk.folder}/dist")
    desk.run(collection)

    assert changes(desk.run(f"{playbook} --check")) > 0
    assert host.run("ls -d /opt/node-agent /etc/node-agent", check=False)[1].count("No such") == 2
    desk.run(playbook)
    desk.run(aliasing)
    assert "alias = " in (desk.folder / "gpu-aliases.conf").read_text()
    server = servers.boot(LARGE_VGPU_FLAVOR, "first", host.name)
    (mdev,) = host.hostdevs(server)[1]
    assert host.output(f"cat /sys/bus/mdev/devices/{mdev}/mdev_type/name") == "LAB-2Q"
    with_vf = servers.boot(VF_FLAVOR, "with a new flavor", host.name)
    assert len(host.hostdevs(with_vf)[0]) == 1
    servers.delete(with_vf)

    errors = host.nova_errors()
    assert changes(desk.run(playbook)) == 0
    assert re.search(rf"{LARGE_VGPU_FLAVOR} +3 +1\n", desk.run(reporting))
    shown = json.loads(desk.run(f"node-agent show {server['id']} --fleet gpu-status --format json"))
    assert (shown["host"], shown["guests"][0]["projectId"]) == (host.name, server["tenant_id"])
    assert host.nova_errors() == errors
