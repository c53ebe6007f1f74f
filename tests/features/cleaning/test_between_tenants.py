"""Cleaning with a real Placement. The tests play Nova's part."""

import threading

import pytest

from lab import faults, guests
from lab.servers.placement import Placement
from lab.servers.proxy import Proxy
from lab.waiting import until

pytestmark = pytest.mark.slow

GPU, OTHER = "0000:b1:00.0", "0000:ca:00.0"
CLASS, TRAIT = "CUSTOM_PCI_10DE_20F1", "HW_PCI_ONE_TIME_USE"


class Card:
    def __init__(self, placement, root, address):
        self.placement, self.root, self.name = placement, root, f"{root}_{address.upper()}"

    def make(self, *traits):
        self.placement.create(self.name, self.root, traits, **{CLASS: 1})
        return self

    def reserve(self):
        self.placement.put(self.name, "inventories", {CLASS: {"total": 1, "reserved": 1}})

    def allocate(self, guest="tenant"):
        return self.placement.allocate(self.name, guests.guest_id(guest + self.name), **{CLASS: 1})

    def use_and_leave(self):
        allocation = self.allocate()
        self.reserve()
        self.placement.call("DELETE", allocation)

    @property
    def is_reserved(self):
        return self.placement.inventories(self.name)[CLASS]["reserved"] == 1


def novas_cards(site, placement, *traits):
    name = site.agent.name
    site.agent.configure(placement={"owner": "nova", **placement.credentials})
    placement.create(name, VCPU=64)
    return [Card(placement, name, each).make(*traits) for each in (GPU, OTHER)]


def switch_on(site, interval=0.5):
    site.agent.configure(discovery={"interval": interval})
    site.switch_on()


def test_a_used_card_is_cleaned_and_released_and_then_nothing_is_written(in_cloud, cloud):
    site, (card, _) = in_cloud, novas_cards(in_cloud, cloud.placement, TRAIT)
    site.command(f'echo "$@" >>{site.host.root}/ran')
    switch_on(site)
    with site.agent.running():
        cloud.wait_until_synced(site.agent.name)
        for count in (1, 2):
            card.use_and_leave()
            until(lambda: not card.is_reserved)
            assert site.resets.done == [(GPU, "bus")] * count
        until(lambda: not cloud.fences(site.agent.name))
        site.json("sync")
        assert site.json("sync")["changes"] == []
    uuid = cloud.placement.find(card.name)["uuid"]
    assert (site.host.root / "ran").read_text() == f"--quick {GPU} {uuid}\n" * 2
    assert "Traceback" not in site.agent.log()


def test_a_command_cleans_without_the_controller_and_doctor_says_that_nobody_else_will(
    in_cloud, placement
):
    site, (card, other) = in_cloud, novas_cards(in_cloud, placement, TRAIT)
    assert "CLEANING_UNATTENDED" not in site.findings()
    allocation = card.allocate()
    card.reserve()
    assert "CLEANING_UNATTENDED" not in site.findings()
    assert site.json("clean", GPU, status=1)["errors"][0]["reason"] == "GpusAllocated"
    placement.call("DELETE", allocation)
    assert "[cleaning] enabled" in site.findings()["CLEANING_UNATTENDED"]
    site.json("clean", GPU)
    assert (card.is_reserved, "CLEANING_UNATTENDED" in site.findings()) == (False, False)

    # Another fence outlasts it, and the card then needs no second cleaning.
    card.use_and_leave()
    site.json("fence", GPU, "--reason", "fan")
    site.json("clean", GPU)
    assert card.is_reserved
    site.json("unfence", GPU)
    assert not card.is_reserved

    switch_on(site)
    other.use_and_leave()
    assert "service is not running" in site.findings()["CLEANING_UNATTENDED"]


def test_someone_elses_reservation_is_never_released(in_cloud, placement):
    card, _ = novas_cards(in_cloud, placement)
    card.reserve()
    assert "still reserved" in in_cloud.json("clean", GPU)["message"]
    assert card.is_reserved


def test_a_fence_on_a_clean_card_ends_without_a_cleaning(in_cloud, placement):
    site, (card, _) = in_cloud, novas_cards(in_cloud, placement, TRAIT)
    switch_on(site)
    site.json("sync")
    site.json("fence", GPU, "--reason", "fan")
    assert (card.is_reserved, site.fence()["sources"]) == (True, ["command"])
    site.json("unfence", GPU)
    assert (card.is_reserved, site.resets.done) == (False, [])


def test_a_card_that_may_have_been_used_during_its_cleaning_is_cleaned_again(in_cloud, placement):
    site, (card, _) = in_cloud, novas_cards(in_cloud, placement, TRAIT)
    card.use_and_leave()

    def release_and_use(*_):
        site.resets.on_reset = lambda *_: None
        placement.put(card.name, "inventories", {CLASS: {"total": 1}})
        card.use_and_leave()

    site.resets.on_reset = release_and_use
    site.json("clean", GPU)
    assert (len(site.resets.done), card.is_reserved) == (2, False)


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_provider_that_is_made_anew_launders_nothing(in_cloud, placement, is_seen):
    site, (card, _) = in_cloud, novas_cards(in_cloud, placement, TRAIT)
    switch_on(site)
    site.json("sync")
    card.use_and_leave()
    if is_seen:
        site.json("sync")
    placement.call("DELETE", placement.path(card.name))
    card.make(TRAIT)
    site.json("sync")
    assert (card.is_reserved, site.fence()["sources"]) == (True, ["cleaning"])

    # Nor does switching cleaning off. A person can vouch for the card.
    site.agent.configure(cleaning={"enabled": False})
    site.json("sync")
    assert card.is_reserved
    assert site.json("unfence", GPU, status=1)["errors"][0]["reason"] == "FencedByWork"
    site.agent.configure(cleaning={"enabled": True})
    assert site.json("unfence", GPU, status=1)["errors"][0]["reason"] == "FencedByWork"
    site.json("unfence", GPU, "--force")
    site.json("sync")
    assert (card.is_reserved, site.fence(), site.resets.done) == (False, None, [])


def test_a_guest_that_outlives_its_allocation_keeps_its_card(in_cloud, placement):
    site, (card, other) = in_cloud, novas_cards(in_cloud, placement, TRAIT)
    switch_on(site)
    site.agent.set_guests(guests.domain("orphan", GPU, running=False))
    card.use_and_leave()
    other.use_and_leave()
    with site.agent.running():
        until(lambda: not other.is_reserved)
        assert (card.is_reserved, site.resets.done) == (True, [(OTHER, "bus")])


def test_with_owner_agent_it_plays_novas_part_too(in_cloud, cloud, name):
    site, placement = in_cloud, cloud.placement
    card = Card(placement, name, GPU)
    switch_on(site)
    site.json("sync")
    assert (TRAIT in placement.traits(card.name), card.is_reserved) == (True, False)
    allocation = card.allocate()
    site.json("sync")
    assert (card.is_reserved, site.fence()) == (True, None)
    site.agent.configure(discovery={"interval": 3600})
    with site.agent.running():
        until(lambda: "in sync" in site.agent.log())
        placement.call("DELETE", allocation)
        until(lambda: not card.is_reserved)
    assert site.resets.done == [(GPU, "bus")]

    # A whole use while the service is stopped shows in the provider's generation.
    placement.call("DELETE", card.allocate())
    site.json("sync")
    assert (card.is_reserved, site.fence()["sources"]) == (True, ["cleaning"])
    assert site.json("decommission")["errors"] == []
    site.run("onboard")
    assert card.is_reserved


def test_before_2025_2_the_guest_can_migrate_and_the_card_is_closed_as_it_leaves(
    site, old_placement, name
):
    site.agent.name = name
    site.agent.configure(
        DEFAULT={"host": name}, placement={"enabled": True}, nova={"version": "2024.1"}
    )
    card, _ = novas_cards(site, old_placement)
    switch_on(site)
    allocation = card.allocate()
    site.agent.set_guests(guests.domain("tenant", GPU, uuid=allocation.rpartition("/")[2]))
    site.json("sync")
    allocation = old_placement.move(allocation)
    site.agent.set_guests()
    site.json("sync")
    assert (card.is_reserved, site.fence()) == (True, None)
    old_placement.call("DELETE", allocation)
    site.json("clean", GPU)
    assert not card.is_reserved

    for guest in ("one", "two"):
        site.agent.set_guests(guests.domain(guest, OTHER))
        site.json("sync")
    assert guests.guest_id("one") in site.findings()["GPU_REUSED_UNCLEANED"]


def test_a_hanging_reset_holds_up_nothing_else_and_a_failed_card_stays_reserved(in_cloud, cloud):
    site, (card, other) = in_cloud, novas_cards(in_cloud, cloud.placement, TRAIT)
    switch_on(site)
    site.agent.configure(cleaning={"timeout": 60})
    hang = threading.Event()
    site.resets.on_reset = lambda address, _: address == GPU and hang.wait(60)
    card.use_and_leave()
    with site.agent.running():
        until(lambda: site.resets.done)
        assert site.json("clean", GPU, status=1)["errors"][0]["reason"] == "CardBusy"
        other.use_and_leave()
        until(lambda: not other.is_reserved)
        assert site.agent.api.metric("gpu_cleaning", pci_address=GPU, state="waiting")
        site.host.write(GPU, current_link_width=4)
        hang.set()
        until(lambda: site.agent.api.metric("gpu_cleaning", state="failed"))
        until(lambda: "link_width" in cloud.fences(site.agent.name)[GPU]["reason"])
        other.use_and_leave()
        until(lambda: not other.is_reserved)
    assert (card.is_reserved, set(site.resets.methods(GPU))) == (True, {"bus"})


def test_the_rom_is_noted_before_the_first_tenant(in_cloud, placement):
    site, (card, _) = in_cloud, novas_cards(in_cloud, placement, TRAIT)
    switch_on(site)
    (site.host.path(GPU) / "rom").write_bytes(b"as shipped")
    with site.agent.running():
        until(lambda: '"rom": "' in (site.agent.state_path / "state.json").read_text())
        until(lambda: not (site.fence() or card.is_reserved))
        assert site.resets.done == []
        (site.host.path(GPU) / "rom").write_bytes(b"as flashed")
        card.use_and_leave()
        until(lambda: "failed its cleaning. rom" in site.agent.log())


def test_a_card_that_cannot_be_reset_waits_for_a_reboot(in_cloud, placement):
    site, (card, _) = in_cloud, novas_cards(in_cloud, placement, TRAIT)
    switch_on(site)
    site.host.write(GPU, reset_method="")
    card.use_and_leave()
    with site.agent.running():
        until(
            lambda: "reset_method is empty" in site.findings().get("CLEANING_UNATTENDED", ""),
            pause=1,
        )
        faults.boot(site.host)
        until(lambda: not card.is_reserved and "reset by a reboot" in site.agent.log())
    assert site.resets.done == []


@pytest.mark.parametrize(
    ("tags", "version", "cleaned"),
    [
        ((True, None), None, [GPU]),
        ((None, None), None, [GPU, OTHER]),
        ((None, False), "2025.1", [GPU]),
        ((None, None), "2025.2", []),
    ],
)
def test_nova_conf_says_which_cards_are_cleaned(site, tmp_path, tags, version, cleaned):
    specs = (
        f'device_spec = {{"address": "{card}"'
        + ("}" if tag is None else f', "one_time_use": "{tag}"}}')
        for card, tag in zip((GPU, OTHER), tags, strict=True)
    )
    (tmp_path / "nova.conf").write_text("\n".join(("[pci]", "report_in_placement = true", *specs)))
    site.agent.configure(nova={"config_files": tmp_path / "nova.conf", "version": version})
    switch_on(site)
    for domains in ([guests.domain("tenant", GPU, OTHER)], []):
        site.agent.set_guests(*domains)
        site.json("sync")
    assert [each for each in (GPU, OTHER) if site.fence(each)] == cleaned
    assert ("GPU_NOT_CLEANED" in site.findings()) == (len(cleaned) < 2 and False not in tags)


def test_the_reservation_of_a_card_that_is_being_built_on_is_left_to_nova(in_cloud, placement):
    site, (card, _) = in_cloud, novas_cards(in_cloud, placement, TRAIT)
    switch_on(site)
    site.json("sync")
    allocation = card.allocate()
    generation = placement.find(card.name)["generation"]
    site.json("sync")
    assert placement.find(card.name)["generation"] == generation

    # If Nova never gets to it, the card is still not offered before it has been cleaned.
    placement.call("DELETE", allocation)
    site.json("sync")
    assert card.is_reserved


def test_a_fences_answer_has_nothing_of_a_cleaning_that_runs_meanwhile(in_cloud, cloud):
    def start_the_cleaning(method, path):
        if is_fencing.is_set():
            may_reset.set()
            until(lambda: "reset 0000" in site.agent.log())

    site, (card, _) = in_cloud, novas_cards(in_cloud, cloud.placement, TRAIT)
    is_fencing, is_resetting, may_reset = (threading.Event() for _ in range(3))
    site.resets.on_reset = lambda *_: is_resetting.set() or may_reset.wait(30)
    switch_on(site, interval=3600)
    card.use_and_leave()
    with Proxy(cloud.placement) as proxy:
        site.agent.configure(placement={"endpoint": proxy.url}, cleaning={"timeout": 30})
        proxy.before = start_the_cleaning
        with site.agent.running():
            assert is_resetting.wait(30)
            is_fencing.set()
            answer = site.agent.api.call("PUT", "/v1/fences", {"reason": "fan"}).json
    assert [change for change in answer["changes"] if change["system"] == "host"] == []
    assert "host: reset" in site.agent.log()


def test_unfence_does_not_advise_forcing_a_card_that_has_its_tenant(in_cloud, placement):
    site, (card, _) = in_cloud, novas_cards(in_cloud, placement, TRAIT)
    switch_on(site)
    card.allocate()
    card.reserve()
    site.json("fence", "all", "--reason", "fan")
    assert (site.json("unfence", "all")["errors"], card.is_reserved) == ([], True)


def test_cards_that_are_fenced_together_stay_clean(in_cloud, tmp_path):
    with Placement(tmp_path / "placement") as placement:
        placement.let_admin_reshape()
        site, cards = in_cloud, novas_cards(in_cloud, placement, TRAIT)
        switch_on(site)
        site.json("sync")
        site.json("fence", "all", "--reason", "fan")
        site.json("sync")
        assert [site.fence(card)["sources"] for card in (GPU, OTHER)] == [["command"]] * 2
        site.json("unfence", "all")
        assert [card.is_reserved for card in cards] == [False, False]
