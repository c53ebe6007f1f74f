"""Under a real Nova, one card serves one tenant after another, and is cleaned in between."""

import pytest

from lab import hosts
from lab.agent import Agent
from lab.resets import Resets
from lab.waiting import until

GPU = "0000:3b:00.0"


@pytest.mark.parametrize("tagged", [True, False])
def test_boot_delete_clean_and_boot_again(
    placement, nova, host, functions_of, name, tmp_path, tagged
):
    hosts.add_a100(host, GPU)
    agent, conf = Agent(tmp_path / "agent", name, host.root, None, placement), tmp_path / "gpu.conf"
    verdict, provider = tmp_path / "passes", f"{name}_{GPU.upper()}"
    agent.configure(
        cleaning={
            "enabled": True,
            "command": f"sh -c 'until test -e {verdict}; do sleep 0.1; done'",
        },
        # Nova's guests are in its own fake libvirt, so the agent sees only their allocations.
        libvirt={"enabled": False},
        discovery={"interval": 0.5},
    )
    choice = ("--passthrough", GPU, *(["--one-time-use"] if tagged else []))
    conf.write_text(agent.json("generate", "nova-conf", *choice)["text"])
    agent.configure(nova={"config_files": conf})
    assert nova.start_compute(name, host, [conf]) is None
    (flavor,) = (flavors := agent.json("generate", "flavors", *choice))["flavors"]
    nova.run_commands(flavors["text"].replace(" gpu.", f" {name}."))
    flavor = flavor["name"].replace("gpu.", f"{name}.")
    assert ("HW_PCI_ONE_TIME_USE" in placement.traits(provider)) == tagged
    agent.command("unfence", GPU, "--force")  # The card is new.
    with Resets(host) as resets, agent.running():
        resets.equip(GPU)
        until(lambda: "in sync" in agent.log())
        for tenant in (1, 2, 3):
            server = nova.boot(flavor, name)
            assert functions_of(server) == {GPU}
            nova.control("refresh")
            assert len(resets.done) == tenant - 1
            nova.call("DELETE", f"/v2.1/servers/{server['id']}")
            until(lambda n=tenant: len(resets.done) == n)
            assert "No valid host" in nova.boot(flavor, name)["fault"]["message"]
            verdict.touch()
            until(lambda: placement.candidates(name, "CUSTOM_PCI_10DE_20F1:1"))
            verdict.unlink()
            nova.control("refresh")
    history = [each["kind"] for each in agent.json("history", GPU)["events"]]
    assert history.count("cleaning") == 3
