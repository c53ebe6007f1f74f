"""A GPU dies and recovers under a real Nova."""

import pytest

from lab import agent as node_agent
from lab import faults, guests, hosts
from lab.waiting import until

ONE, TWO = "0000:3b:00.0", "0000:5e:00.0"


@pytest.mark.parametrize("death", ["off the bus", "vanished"])
@pytest.mark.parametrize("kind", ["passthrough", "vgpu"])
def test_servers_avoid_a_dead_gpu_until_it_recovers(
    cloud, nova, host, functions_of, name, tmp_path, kind, death
):
    add = hosts.add_t4 if kind == "vgpu" else hosts.add_a100
    for address in (ONE, TWO):
        add(host, address)
    agent = cloud.enrol(tmp_path / "agent", name, host.root, owner="nova")
    agent.configure(discovery={"interval": 1}, health={"grace": 0.2, "hold_down": 1})
    choice = ("--vgpu", "all=nvidia-232") if kind == "vgpu" else ("--passthrough", "all")
    generate = ("--config-file", agent.config, "generate")
    (tmp_path / "nova.conf").write_text(node_agent.output(*generate, "nova-conf", *choice))
    agent.configure(nova={"config_files": tmp_path / "nova.conf"})
    assert nova.start_compute(name, host, [tmp_path / "nova.conf"]) is None
    flavor = agent.json("generate", "flavors", *choice)["flavors"][0]
    request = {"name": name, "vcpus": 1, "ram": 512, "disk": 1}
    flavor_id = nova.call("POST", "/v2.1/flavors", {"flavor": request})["flavor"]["id"]
    specs = {"extra_specs": flavor["properties"]}
    nova.call("POST", f"/v2.1/flavors/{flavor_id}/os-extra_specs", specs)
    resources = "VGPU:1" if kind == "vgpu" else "CUSTOM_PCI_10DE_20F1:1"

    def on_offer():
        found = cloud.placement.candidates(name, resources, required="!CUSTOM_GPU_UNHEALTHY")
        return any("3b" in each.lower() for each in found)

    def let_nova_look():
        nova.control("set_devices", documents=guests.node_devices(host))
        nova.control("refresh")

    with agent.running() as process:
        cloud.wait_until_synced(name)
        assert on_offer()
        host.remove(ONE) if death == "vanished" else faults.fall_off_bus(host, ONE)
        until(lambda: cloud.fences(name).get(ONE, {}).get("effective"))
        assert not on_offer()
        process.kill()
    for _ in range(2):
        let_nova_look()
        assert not on_offer()
    # Until the other card is full, and then the dead one is not tried either.
    for _ in range(4 if kind == "vgpu" else 1):
        assert functions_of(nova.boot(name, name)) == {TWO}
    assert "No valid host" in nova.boot(name, name)["fault"]["message"]

    add(host, ONE) if death == "vanished" else faults.answer_again(host, ONE)
    let_nova_look()
    assert not on_offer()
    with agent.running():
        until(on_offer)
        let_nova_look()
        assert functions_of(nova.boot(name, name)) == {ONE}
    # Nova logs the second once, when it first loads its cache.
    expected = ("NoValidHost", "memcache")
    assert [
        e for e in nova.control("logged_errors") if not any(each in e for each in expected)
    ] == []
