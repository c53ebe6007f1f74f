"""The agent restarts the newest and the oldest Nova, on the fake libvirt that each ships."""

import pytest

from lab import guests, paths
from lab.nvidia.driver import Driver
from lab.restart_command import RestartCommand
from lab.servers.nova import Nova

A2 = "0000:17:00.0"

pytestmark = pytest.mark.xdist_group("nova")


@pytest.fixture(params=["newest", pytest.param("oldest", marks=pytest.mark.cloud)])
def nova(request, cloud, tmp_path):
    if request.param == "newest":
        newest = request.getfixturevalue("started_nova")
        with newest.thawed():
            yield newest
    else:
        with Nova(tmp_path / "nova", cloud.placement, paths.OLD_NOVA) as oldest:
            yield oldest


def test_one_line_of_layout_leads_to_a_flavor_that_boots(
    cloud, nova, functions_of, host, name, tmp_path
):
    def restart():
        nova.control("set_devices", documents=guests.node_devices(host))
        return nova.control("compute_restart", name=name, files=[str(conf)])

    def apply(entry):
        (tmp_path / "layout.yaml").write_text(f"version: 1\nlayouts: {{all: [{entry}]}}")
        agent.json("layout", "apply")
        driver.settle()

    def flavor_for_the_layout():
        (flavor,) = agent.json("generate", "flavors")["flavors"]
        request = {"name": f"{name}.{command.count}", "vcpus": 1, "ram": 512, "disk": 1}
        made = nova.call("POST", "/v2.1/flavors", {"flavor": request})["flavor"]
        specs = {"extra_specs": flavor["properties"]}
        nova.call("POST", f"/v2.1/flavors/{made['id']}/os-extra_specs", specs)
        return made["name"]

    agent, conf = cloud.enrol(tmp_path / "agent", name, host.root, "nova"), tmp_path / "gpu.conf"
    conf.touch()
    with Driver(host) as driver, RestartCommand(restart) as command:
        driver.add(A2, "A2")
        assert nova.start_compute(name, host, [conf]) is None
        agent.configure(
            layout={"file": tmp_path / "layout.yaml", **driver.options},
            nova={"config_files": conf, "managed_file": conf, "restart_command": command.line},
        )
        agent.set_guests()
        former = None
        for entry, function in [
            ("{vgpu: {A2-8Q: 1}}", "0000:17:00.4"),
            ("{vgpu: {A2-4Q: 1}}", "0000:17:00.4"),
            ("{passthrough: true}", A2),
        ]:
            apply(entry)
            if former:
                assert "No valid host" in nova.boot(former, name)["fault"]["message"]
            former = flavor_for_the_layout()
            server = nova.boot(former, name)
            assert functions_of(server) == {function}
            nova.delete(server)
        errors = [each for each in nova.control("logged_errors") if "NoValidHost" not in each]
        assert (command.count, [each for each in errors if "memcache" not in each]) == (3, [])
