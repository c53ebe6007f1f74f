"""A layout's change goes on to Nova. Placement and Kubernetes are real; Nova's reports are played.

tests/system has the same with nova-compute itself.
"""

import json
import re

import pytest

from lab import agent, guests
from lab.waiting import until

GPU, OTHER = "0000:17:00.0", "0000:3b:00.0"
T4_4Q = "CUSTOM_VGPU_NVIDIA_232"
WHOLE_T4 = "CUSTOM_PCI_10DE_1EB8"


@pytest.mark.parametrize(
    ("model", "before", "after", "sold"),
    [
        ("L40S", "vgpu: L40S-24Q", "vgpu: L40S-12Q", "CUSTOM_VGPU_NVIDIA_1153"),
        ("A2", "vgpu: A2-4Q", "vgpu: A2-8Q", "CUSTOM_VGPU_NVIDIA_747"),
        ("T4", "vgpu: T4-4Q", "passthrough: true", WHOLE_T4),
        ("T4", "passthrough: true", "vgpu: T4-4Q", T4_4Q),
    ],
)
def test_a_card_is_off_sale_until_placement_offers_what_it_is(
    nova_host, model, before, after, sold
):
    site = nova_host.site
    site.driver.add(GPU, model)
    site.apply(f"{{{before}}}")
    nova_host.by_hand()
    assert (site.states(), len(nova_host.on_sale())) == ({GPU: "applied"}, 1)

    site.apply(f"{{{after}}}")
    assert "generate nova-conf" in site.result["warnings"][-1]
    site.json("sync")
    assert (nova_host.on_sale(), "waits for Nova" in nova_host.message()) == (set(), True)
    assert nova_host.problems() == [("LAYOUT_NOVA_DIFFERS", GPU)]

    site.run("generate", "nova-conf", "--output", nova_host.conf)
    assert ("report_in_placement" in nova_host.conf.read_text()) == (model != "A2")
    site.json("sync")
    assert (nova_host.on_sale(), site.states()) == (set(), {GPU: "waiting"})

    nova_host.report()
    site.json("sync")
    assert (nova_host.on_sale(), site.states(), site.fences()) == ({sold}, {GPU: "applied"}, {})
    assert nova_host.problems() == []


@pytest.mark.parametrize("has_waited", [False, True])
@pytest.mark.parametrize("by_service", [False, True])
def test_nova_may_delete_the_provider_at_any_step_of_a_change(nova_host, by_service, has_waited):
    """Placement refuses that while the agent has its allocation there, and a build then fails."""

    def consumers():
        provider = placement.path(f"{nova_host.name}_pci_0000_17_00_0")
        return len(placement.get(f"{provider}/allocations")["allocations"])

    site, placement, seen = nova_host.site, nova_host.placement, []
    site.driver.add(GPU, "T4")
    site.apply("{vgpu: T4-4Q}")
    nova_host.by_hand()
    if has_waited:
        site.agent.set_guests(guests.domain("tenant", next(iter(site.mdevs()))))
        site.apply("{vgpu: {T4-1Q: 1}}", status=1)
        assert consumers() == 1
        site.agent.set_guests()
    site.driver.after_effect = lambda: seen.append((consumers(), nova_host.on_sale()))
    site.want("{vgpu: {T4-1Q: 1}}")
    if by_service:
        with site.agent.running():
            until(lambda: len(seen) == 5)
    else:
        site.apply()
    assert seen == [(0, set())] * 5


def test_a_card_that_awaits_nova_stays_fenced_without_its_layout_until_it_is_forced(nova_host):
    site = nova_host.site
    site.driver.add(GPU, "L40S")
    site.apply("{vgpu: L40S-24Q}")
    nova_host.by_hand()
    site.apply("{vgpu: L40S-12Q}")
    site.file.write_text("{version: 1, layouts: {a: [], b: []}}")
    site.json("sync")
    assert (list(site.fences()), nova_host.on_sale()) == ([GPU], set())
    site.json("unfence", GPU, "--force")
    site.json("sync")
    assert site.fences() == {}


def test_a_fence_is_back_at_once_when_nova_has_changed_the_class(nova_host):
    site = nova_host.site
    site.driver.add(GPU, "L40S")
    site.apply("{vgpu: L40S-24Q}")
    nova_host.by_hand()
    site.json("fence", GPU, "--reason", "fan")
    site.apply("{vgpu: L40S-12Q}")
    site.agent.configure(discovery={"interval": 3600}, health={"interval": 3600})
    with site.agent.running():
        site.run("generate", "nova-conf", "--output", nova_host.conf)
        until(lambda: "Placement offers 2 of" in site.agent.log())
        nova_host.report()
        until(lambda: "is on 1 GPU" in site.agent.log())
        until(lambda: nova_host.on_sale() == set())


@pytest.mark.parametrize(("model", "kind"), [("L40S", "L40S-24Q"), ("A2", "A2-4Q")])
def test_the_file_describes_a_card_that_waits_for_its_tenant_as_it_is(nova_host, model, kind):
    site = nova_host.site
    site.driver.add(GPU, model)
    site.apply(f"{{vgpu: {kind}}}")
    nova_host.by_hand()
    before = nova_host.conf.read_text()
    site.agent.set_guests(guests.domain("tenant", next(iter(site.mdevs()), "0000:17:00.4")))
    site.apply("{passthrough: true}", status=1)
    assert site.json("generate", "nova-conf")["text"].endswith(before)

    refused = site.run("generate", "nova-conf", "--passthrough", GPU, "--output", nova_host.conf)
    assert (refused.status, "is in use" in refused.err) == (1, True)
    assert nova_host.conf.read_text() == before


def test_a_held_card_keeps_its_class_and_an_alias_is_not_repeated(nova_host):
    site = nova_host.site
    site.driver.add(GPU, "T4")
    site.driver.add(OTHER, "T4")
    site.apply("{passthrough: true}", f"{{address: '{GPU}', vgpu: T4-4Q}}")
    text = site.json("generate", "nova-conf")["text"]
    (alias,) = re.findall("alias = .*", text)
    nova_host.conf.write_text(text.replace(f"mdev_class = {T4_4Q}", "").replace(alias, ""))
    (nova_host.folder / "aliases.conf").write_text(f"[pci]\n{alias}\n")
    nova_host.report()

    def regenerated():
        done = site.run("generate", "nova-conf", "--output", nova_host.conf)
        assert (done.status, "alias =" in nova_host.conf.read_text()) == (0, False)
        return "mdev_class" in nova_host.conf.read_text(), "keeps the class VGPU" in done.err

    build = nova_host.placement.allocate(f"{nova_host.name}_pci_0000_17_00_0", VGPU=1)
    assert regenerated() == (False, True)
    nova_host.placement.call("DELETE", build)
    assert regenerated() == (True, False)


def test_a_desk_prints_what_every_layout_needs(nova_host, kubernetes, name, tmp_path):
    site = nova_host.site
    site.driver.add(GPU, "L40S")
    site.driver.add(OTHER, "T4")
    small = "[{model: L40S, vgpu: L40S-4Q}, {model: T4, vgpu: T4-4Q}]"
    large = "[{model: L40S, vgpu: L40S-24Q}, {model: T4, vgpu: T4-1Q}]"
    site.file.write_text(
        f"version: 1\nlayouts: {{a: {small}, b: {large}, c: [{{passthrough: true}}]}}"
    )
    needed, aliases = {}, set()
    for layout in "abc":
        site.agent.configure(layout={"name": layout})
        site.apply()
        needed |= {f["name"]: f for f in site.json("generate", "flavors")["flavors"]}
        aliases |= {*re.findall("alias = .*", site.json("generate", "nova-conf")["text"])}
    site.json("sync")
    fleet = tmp_path / "fleet.json"
    fleet.write_text(json.dumps({"kind": "List", "items": [kubernetes.hypervisor(name)]}))
    offered = site.json("generate", "flavors", "--all", "--fleet", fleet)["flavors"]
    assert ({flavor["name"]: flavor for flavor in offered}, len(needed)) == (needed, 6)
    text = site.json("generate", "aliases", "--fleet", fleet)["text"]
    assert sorted(re.findall("alias = .*", text)) == sorted(aliases)
    at_a_desk = ("--config-file", "/dev/null", "generate", "aliases")
    text = agent.output(*at_a_desk, "--kubeconfig", kubernetes.admin_kubeconfig)
    assert aliases <= set(re.findall("alias = .*", text))
