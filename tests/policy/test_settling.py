"""Work in progress is no finding."""

from dataclasses import replace

from lab.agent import Agent
from lab.nvidia.driver import Driver
from lab.resets import Resets
from lab.waiting import until
from node_agent.model.finding import Code, Finding
from node_agent.model.pci import PciAddress
from node_agent.policy.doctor.settling import Settling

CARD, OTHER = map(PciAddress.parse, ("0000:17:00.0", "0000:b1:00.0"))


def finding(code, device=None):
    return Finding(code, device, "", "")


def test_a_finding_that_comes_of_a_race_must_last_before_the_service_reports_it():
    racy, plain = finding(Code.LIBVIRT_DIFFERS), finding(Code.VFS_DISABLED)
    settling = Settling()
    assert settling.filter([racy], now=0) == (racy,)
    assert settling.filter([], now=1) == ()
    assert settling.filter([racy, plain], now=2) == (plain,)
    assert settling.filter([racy], now=7) == (racy,)


def test_a_file_that_goes_in_the_middle_of_a_scan_is_no_finding():
    unreadable, settling = finding(Code.DEVICE_UNREADABLE), Settling()
    settling.filter([], now=0)
    assert [settling.filter([unreadable], now, [CARD]) for now in (1, 60)] == [(), ()]
    assert [settling.filter([unreadable], now) for now in (61, 66)] == [(), (unreadable,)]


def test_a_missing_provider_must_last_even_at_the_start():
    missing, settling = finding(Code.PROVIDER_MISSING), Settling([Code.PROVIDER_MISSING])
    assert [settling.filter([missing], now) for now in (0, 299, 300)] == [(), (), (missing,)]


def test_a_changing_cards_findings_neither_come_nor_go():
    old, new = finding(Code.IOMMU_GROUP_SHARED, CARD), finding(Code.PROVIDER_DEVICE_GONE, CARD)
    unnamed, fault = finding(Code.ALIAS_UNMATCHED), finding(Code.GPU_UNHEALTHY, CARD)
    others = {replace(new, device=OTHER), finding(Code.NOVA_CONFIG_SYNTAX), fault}
    settling = Settling()
    settling.filter([old], now=0)
    assert set(settling.filter([new, unnamed, *others], 1, [CARD])) == {old, *others}
    assert set(settling.filter([new, unnamed], now=2)) == {new, unnamed}


def test_a_reset_of_a_vgpu_card_raises_nothing_in_the_service_or_in_doctor(host, tmp_path):
    def look_meanwhile(*_):
        scans = agent.api.metric("scan_duration_seconds_count")
        agent.hang_up()
        until(lambda: agent.api.metric("scan_duration_seconds_count") > scans)
        seen.append((driver.driver_of(str(CARD)), agent.api.call("GET", "/v1/findings").json))

    agent, seen = Agent(tmp_path / "agent", "hv", host.root, None, None), []
    (tmp_path / "nova.conf").write_text("[devices]\nenabled_mdev_types = nvidia-230\n")
    agent.configure(nova={"config_files": tmp_path / "nova.conf"}, libvirt={"enabled": False})
    (tmp_path / "layout.yaml").write_text("{version: 1, layouts: {a: [{vgpu: {nvidia-230: 1}}]}}")
    with Driver(host) as driver, Resets(host) as resets:
        agent.configure(layout={"file": tmp_path / "layout.yaml", **driver.options})
        driver.add(str(CARD), "T4")
        resets.equip(str(CARD))
        resets.on_reset = look_meanwhile
        agent.json("layout", "apply", "--force")
        with agent.running():
            until(lambda: "The layout a is on" in agent.log())
            assert agent.json("reset", CARD, "--force")["passed"]
    ((bound_to, audit),) = seen
    assert (bound_to, [f for f in audit["findings"] if f["severity"] != "info"]) == (None, [])
    assert (" ERROR " in agent.log(), "is waiting" in agent.log()) == (False, False)


def test_a_card_that_is_away_for_less_than_the_grace_has_no_finding(
    cloud, beside_nova, mixed, name
):
    cloud.placement.create(name, VCPU=64)
    cloud.placement.create(f"{name}_0000:B1:00.0", name, CUSTOM_PCI_10DE_20F1=1)
    beside_nova.configure(health={"grace": 4}, discovery={"interval": 0.5})
    with beside_nova.running():
        cloud.wait_until_synced(name)
        mixed.remove(str(OTHER))
        until(lambda: cloud.fences(name).get(str(OTHER), {}).get("effective"))
    assert "PROVIDER_DEVICE_GONE" not in beside_nova.log()
