"""Which cards are dirty, and when the service cleans them. It runs on a clock of the test's."""

import subprocess

import pytest

from lab import faults, guests, hosts, paths
from lab.agent import Agent
from lab.nvidia.driver import Driver
from lab.resets import Resets
from lab.stepping import Clock, SteppedService
from lab.waiting import until

GPU, OTHER = "0000:b1:00.0", "0000:ca:00.0"
CLASS = "CUSTOM_PCI_10DE_20F1"


@pytest.fixture
def site(site):
    site.agent.configure(placement={"owner": "agent"})
    return site


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def service(site, clock):
    def step(seconds=0):
        with SteppedService(site.agent.config, clock) as stepped:
            stepped.step(seconds)

    return step


def has_a_tenant(site, address=GPU):
    for domains in ([guests.domain("tenant", address)], []):
        site.agent.set_guests(*domains)
        site.json("sync")


@pytest.mark.slow
def test_only_force_releases_a_card_whose_cleaning_has_failed_or_is_running(site):
    site.command("exit 1")
    site.json("clean", GPU, status=1)
    assert site.json("unfence", GPU, status=1)["errors"][0]["reason"] == "FencedByWork"
    assert site.fence()["sources"] == ["cleaning"]
    site.json("unfence", GPU, "--force")
    assert site.fence() is None

    begun = site.host.root / "begun"
    site.command(f"touch {begun}; while test -e {begun}; do sleep 0.05; done")
    site.agent.configure(cleaning={"timeout": 60})
    with subprocess.Popen([paths.NODE_AGENT, "--config-file", site.agent.config, "clean", GPU]):
        until(begun.exists)
        try:
            done = site.run("unfence", GPU)
            assert (done.status, site.fence()["sources"]) == (1, ["cleaning", "reset"])
        finally:
            begun.unlink()
    assert site.fence() is None


def test_switching_cleaning_on_cleans_every_card_a_few_at_a_time(site, service):
    cards = [GPU, OTHER]
    for bus in range(0x41, 0x47):
        cards.append(hosts.add_a100(site.host, f"0000:{bus:02x}:00.0").name)
        site.resets.equip(cards[-1])
    has_a_tenant(site, OTHER)
    site.agent.configure(cleaning={"enabled": True})
    site.json("sync")
    assert [card for card in cards if site.fence(card)] == [OTHER, "0000:41:00.0"]

    # A site's command that is broken takes no more than these.
    site.command("exit 1")
    service()
    assert len(site.json("discover")["gpu"]["fences"]) == len(site.resets.done) == 2
    site.command("true")
    site.resets.done.clear()
    service(10)
    assert sorted(card for card, _ in site.resets.done) == sorted(cards)
    service(86400)
    assert (site.json("discover")["gpu"]["fences"], len(site.resets.done)) == ([], 8)


def test_a_card_is_not_clean_after_cleaning_was_off_for_a_while(site, service):
    site.switch_on()
    site.agent.configure(cleaning={"enabled": False})
    has_a_tenant(site)
    site.agent.configure(cleaning={"enabled": True})
    service()
    assert site.resets.done == [(GPU, "bus"), (OTHER, "bus")]


def test_a_failed_cleaning_is_tried_again_ever_more_seldom(site, clock):
    site.switch_on()
    site.command(f"test -e {site.host.root}/server")
    has_a_tenant(site)
    clock.now += 1000
    start, times = clock.now, []
    site.resets.on_reset = lambda *_: times.append(round(clock.now - start))
    with SteppedService(site.agent.config, clock) as service:
        service.step()
        for _ in range(10):
            clock.now = min(service.agent.runner.run_due(), clock.now + 86400)
            service.step()
        assert times == [0, 10, 30, 70, 150, 310, 630, 1270, 2550, 5110, 8710]
        assert "tries again by itself" in site.findings()["CLEANING_FAILED"]
        (site.host.root / "server").touch()
        service.step(3600)
    assert (site.fence(), len(times)) == (None, 12)


@pytest.mark.parametrize("changed", ["rom", "config"])
def test_a_changed_rom_or_identity_waits_for_a_person(site, service, changed):
    def spoil(*_):
        with (site.host.path(GPU) / changed).open("r+b") as file:
            file.seek(0x2C)
            file.write(b"\1")

    (site.host.path(GPU) / "rom").write_bytes(bytes(64))
    site.switch_on()
    service()
    has_a_tenant(site)
    site.resets.on_reset = spoil
    for seconds in (0, 86400):
        service(seconds)
    assert (len(site.resets.done), site.fence()["sources"]) == (1, ["cleaning"])


def test_only_a_reboot_after_the_tenant_stands_in_for_a_reset(site):
    site.switch_on()
    site.host.write(GPU, reset_method="")
    site.agent.set_guests(guests.domain("tenant", GPU))
    site.json("sync")
    faults.boot(site.host)
    site.agent.set_guests()
    for _ in ("before the service has seen it go", "and after"):
        assert site.json("clean", GPU, status=1)["errors"][0]["reason"] == "ResetUnsafe"
        site.json("sync")
    faults.boot(site.host)
    assert site.json("clean", GPU)["method"] == "a reboot"


def test_one_reboot_does_for_all_the_unknown_cards_that_cannot_be_reset(site, service):
    for card in (GPU, OTHER):
        site.host.write(card, reset_method="")
    site.agent.configure(cleaning={"enabled": True})
    service()
    assert [bool(site.fence(card)) for card in (GPU, OTHER)] == [True, False]
    faults.boot(site.host)
    service()
    assert [len(site.events("cleaning", card)) for card in (GPU, OTHER)] == [1, 1]
    assert (site.fence(GPU), site.fence(OTHER), site.resets.done) == (None, None, [])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["decommission", "deletion"])
def test_an_allocation_counts_on_a_provider_that_was_made_anew(in_cloud, placement, name, how):
    site, provider = in_cloud, f"{name}_{GPU.upper()}"

    def tenant_seen_as_an_allocation():
        allocation = placement.allocate(provider, **{CLASS: 1})
        site.json("sync")
        placement.call("DELETE", allocation)
        site.json("sync")
        assert provider not in placement.candidates(name, f"{CLASS}:1")
        site.json("clean", GPU)

    site.switch_on()
    for _ in range(2):
        tenant_seen_as_an_allocation()
    if how == "decommission":
        site.json("decommission")
        site.run("onboard")
    else:
        placement.call("DELETE", placement.path(provider))
        site.json("sync")
    # Whatever the old provider could have shown is lost.
    assert site.fence()["sources"] == ["cleaning"]
    site.json("clean", GPU)
    tenant_seen_as_an_allocation()


@pytest.mark.slow
def test_a_tasks_fence_does_not_leave_a_one_time_use_card_reserved(in_cloud, placement, name):
    site, provider = in_cloud, f"{name}_{GPU.upper()}"
    site.agent.configure(placement={"owner": "nova"})
    placement.create(name, VCPU=8)
    placement.create(provider, name, ["HW_PCI_ONE_TIME_USE"], **{CLASS: 1})
    site.json("reset", GPU)
    assert placement.candidates(name, f"{CLASS}:1") == [provider]


@pytest.mark.parametrize(
    ("levels", "is_said"), [("[none] integrity", False), ("none [integrity]", True)]
)
def test_doctor_names_the_checks_that_lockdown_forbids(site, levels, is_said):
    site.switch_on()
    site.host.write(site.host.root / "sys/kernel/security", lockdown=f"{levels} confidentiality")
    assert ("memory_cleared" in site.findings().get("CLEANING_CHECKS_SKIPPED", "")) == is_said


@pytest.mark.parametrize("first", ["vgpu: {T4-4Q: 1}", "passthrough: true"])
def test_a_card_is_cleaned_between_vgpus_and_passthrough(host, tmp_path, first):
    def serve(entry, *domains):
        file.write_text(f"{{version: 1, layouts: {{a: [{{{entry}}}]}}}}")
        agent.set_guests(*domains)
        with SteppedService(agent.config) as service:
            service.step()
            return service.agent.snapshot().health.fenced

    agent, file = Agent(tmp_path / "agent", "hv", host.root, None, None), tmp_path / "layout.yaml"
    (then,) = {"vgpu: {T4-4Q: 1}", "passthrough: true"} - {first}
    with Driver(host) as driver, Resets(host) as resets:
        card = driver.add(GPU, "T4")
        resets.equip(GPU)
        agent.configure(layout={"file": file, **driver.options}, placement={"owner": "agent"})
        serve(first)
        agent.configure(cleaning={"enabled": True, "command": f"sh -c 'test -e {tmp_path}/up'"})
        serve(first, guests.domain("tenant", next(iter(card.vgpus), GPU)))
        assert resets.done == []
        # It has its new shape, and is not offered until the site's command has passed.
        assert serve(then)
        assert (bool(card.vgpus), bool(resets.done)) == (then != "passthrough: true", True)
        (tmp_path / "up").touch()
        assert agent.json("clean", GPU)["message"].endswith("It has no fence.")
