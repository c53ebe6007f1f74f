"""From bare cards and a layout, through the generated files, to servers on a real Nova."""

from lab.nvidia.driver import Driver
from lab.waiting import until

A2, L40S, H100, A100 = (f"0000:{bus}:00.0" for bus in ("17", "26", "3b", "5e"))
LAYOUT = """\
version: 1
layouts:
  all:
    - {model: A2, vgpu: {A2-8Q: 1}}
    - {model: L40S, vgpu: L40S-24Q}
    - {model: H100 80GB, passthrough: true}
    - {model: A100 40GB, vgpu: {A100-1-5C: 1, A100-2-10C: 1}}
"""


def test_servers_boot_on_what_the_layout_has_made(cloud, nova, functions_of, host, name, tmp_path):
    agent, conf = cloud.enrol(tmp_path / "agent", name, host.root, "nova"), tmp_path / "gpu.conf"
    (tmp_path / "layout.yaml").write_text(LAYOUT)
    with Driver(host) as driver:
        for address, model in ((A2, "A2"), (L40S, "L40S"), (H100, "H100"), (A100, "A100")):
            driver.add(address, model)
        agent.configure(layout={"file": tmp_path / "layout.yaml", **driver.options})
        agent.set_guests()
        agent.json("layout", "apply")
        conf.write_text(agent.json("generate", "nova-conf")["text"])
        agent.configure(nova={"config_files": conf})
        assert nova.start_compute(name, host, [conf]) is None
        flavors = agent.json("generate", "flavors")
        # Flavors are cloud-wide, and another test may have made some of the same name.
        nova.run_commands(flavors["text"].replace(" gpu.", " layout."))
        agent.json("sync")

        def boot(label):
            flavor = next(each["name"] for each in flavors["flavors"] if label in each["label"])
            return nova.boot(flavor.replace("gpu.", "layout."), name)

        tenant = boot("A2-8Q")
        assert functions_of(tenant) == {"0000:17:00.4"}
        assert "No valid host" in boot("A2-8Q")["fault"]["message"]
        assert functions_of(boot("L40S-24Q")) < {"0000:26:00.4", "0000:26:00.5"}
        assert functions_of(boot("H100")) == {H100}
        assert functions_of(boot("A100-2-10C")) == {"0000:5e:00.4"}

        # Nova took the mdevs that were there, and its allocation alone makes a card wait.
        xml = nova.control("hypervisor")["guests"][tenant["id"]]
        assert next(iter(driver.cards[A2].vgpus)) in xml
        (tmp_path / "layout.yaml").write_text(LAYOUT.replace("A2-8Q", "A2-4Q"))
        assert f"allocated to {tenant['id']}" in agent.command("layout", "apply").stderr
        nova.call("DELETE", f"/v2.1/servers/{tenant['id']}")
        until(lambda: not nova.answers(f"/v2.1/servers/{tenant['id']}"))
        agent.json("layout", "apply")
        assert driver.vgpus(A2) == {"A2-4Q": 1}
        # Until nova.conf has the new type, no tenant is sent to the card.
        assert "No valid host" in boot("A2-8Q")["fault"]["message"]
