"""What a scan saves, and what it leaves alone."""

import contextlib

import pytest

from lab import guests
from lab.agent import Agent, in_process

CARD = "0000:b1:00.0"
TENANT = "0c4e7a52-91d3-4f6b-8a27-5be1d0c39f48"


@pytest.fixture
def lab(mixed, tmp_path):
    lab = Agent(tmp_path / "agent", "hv", mixed.root, None, None)
    lab.set_guests(guests.domain("tenant", CARD, uuid=TENANT))
    return lab


def scanned(lab):
    with contextlib.closing(in_process(lab.config, dry_run=False)) as agent:
        agent.scanner.scan(save=True)
        return agent.store.read()


def test_a_scan_that_finds_the_same_guests_writes_nothing(lab, tmp_path):
    assert scanned(lab).history.tenants == {TENANT}
    (file,) = tmp_path.rglob("state.json")
    written_at = file.stat().st_mtime_ns
    scanned(lab)
    assert file.stat().st_mtime_ns == written_at


def test_the_tenants_stay_on_record_while_libvirt_is_away(lab, tmp_path):
    scanned(lab)
    lab.configure(libvirt={"uri": f"test://{tmp_path}/absent.xml"})
    assert scanned(lab).history.tenants == {TENANT}
