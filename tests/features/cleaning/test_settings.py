"""The settings that outlast a reset, and the words with which a card refuses a read."""

import pytest

from lab.resets import BOOTED, CLEARED
from node_agent.features.cleaning.model import Unread
from node_agent.features.cleaning.policy import nvidia_flags
from node_agent.model.pci import PciId

GPU = "0000:b1:00.0"
T4, A100, H100, B200 = (PciId("10de", product) for product in ("1eb8", "20f1", "2331", "2901"))
ECC, MIG, HOPPERS_MODES, BLACKWELLS_MODE = 0x9A0470, 0x1404, 0x1182CC, 0x590
REFUSED = 0xBADF1100


def words(card, changes=None):
    """A card that has booted and cleared its memory, with ECC on and all else off."""
    return (
        {r.offset: r.wanted for r in nvidia_flags.of(card).registers} | {ECC: 1} | (changes or {})
    )


def judged(card, after, before=None):
    baseline = nvidia_flags.settings(card, words(card, before))
    found = nvidia_flags.judge(
        card, after if isinstance(after, Unread) else words(card, after), None, baseline
    )
    return {name: f"{result} {message}" for name, (result, message) in found}


@pytest.mark.parametrize(
    ("card", "after", "named"),
    [
        (T4, {ECC: 0}, "ECC is off, and was on"),
        (A100, {MIG: 1 << 15}, "MIG mode is on, and was off"),
        (H100, {HOPPERS_MODES: 1, CLEARED: REFUSED, ECC: REFUSED}, "confidential mode is on"),
        (H100, {HOPPERS_MODES: 3}, "confidential mode is devtools, and was off"),
        (H100, {HOPPERS_MODES: 0x20, CLEARED: REFUSED, ECC: REFUSED}, "protected PCIe is on"),
        (B200, {BLACKWELLS_MODE: 1, 0x8A004C: REFUSED, 0x8AA128: 0xBADF5040}, "confidential mode"),
        (T4, {ECC: REFUSED + 1}, "ECC is unreadable, and was on"),
    ],
)
def test_the_one_that_differs_is_named(card, after, named):
    found = judged(card, after)
    assert [name for name, text in found.items() if text.startswith("fail")] == ["settings"]
    assert found["settings"].startswith(f"fail Its {named}")
    assert ";" not in found["settings"]


@pytest.mark.parametrize("card", [T4, A100, H100, B200])
def test_a_card_that_is_as_before_passes(card):
    assert [text[:4] for text in judged(card, {}).values()] == ["pass"] * 3


def test_mig_mode_counts_only_where_it_outlasts_a_reset():
    assert judged(H100, {MIG: 1 << 15})["settings"].startswith("pass")


def test_a_site_may_run_a_card_in_confidential_mode():
    walled = {HOPPERS_MODES: 1, CLEARED: REFUSED, ECC: REFUSED}
    found = judged(H100, walled, before=walled)
    assert found["memory_cleared"].startswith("skip Its confidential mode is on")
    assert found["settings"].startswith("pass")
    assert "confidential mode is off, and was on" in judged(H100, {}, before=walled)["settings"]


@pytest.mark.parametrize(("check", "offset"), [("booted", BOOTED), ("memory_cleared", CLEARED)])
def test_a_refused_read_is_no_value(check, offset):
    assert judged(A100, {offset: REFUSED})[check].startswith("fail It refuses to show")
    assert "ECC" not in nvidia_flags.settings(A100, words(A100, {ECC: REFUSED + 1}))


def test_only_lockdown_excuses_a_bar0_that_cannot_be_read_any_more():
    assert judged(A100, Unread("Locked", is_forbidden=True))["settings"].startswith("skip")
    assert judged(A100, Unread("Gone"))["settings"].startswith("fail")


def test_the_reset_applies_what_a_tenant_has_left_pending(site):
    for offset, value in words(A100).items():
        site.resets.set_register(GPU, offset, value)
    assert site.checks("clean", GPU)["settings"] == "skip"
    site.resets.on_reset = lambda *_: site.resets.set_register(GPU, ECC, 0)
    site.json("clean", GPU, status=1)
    assert "ECC is off, and was on" in site.fence()["reason"]
    site.json("clean", GPU, "--accept-rom", status=1)

    # The site's command may set it back, and is not taken at its word.
    site.command("true")
    site.json("clean", GPU, status=1)
    bar0 = site.host.path(GPU) / "resource0"
    site.command(f"printf '\\1' | dd of={bar0} bs=1 seek={ECC} conv=notrunc")
    assert (site.checks("clean", GPU)["settings"], site.fence()) == ("pass", None)

    site.command("true")
    site.json("clean", GPU, "--accept-settings")
    assert site.checks("clean", GPU)["settings"] == "pass"
