import dataclasses
import json
import multiprocessing
import shutil
from pathlib import Path

import pytest

from lab import paths
from node_agent.model.errors import BadInput, Refused
from node_agent.state import record
from node_agent.state.record import state_file
from node_agent.state.store import DiskStore

FORMAT_1 = paths.TEST_DATA / "state-v1.json"
FORMAT_2 = FORMAT_1.with_name("state-v2.json")
FORMAT_3 = FORMAT_1.with_name("state-v3.json")
FORMAT_4 = FORMAT_1.with_name("state-v4.json")


@pytest.fixture
def store(tmp_path):
    shutil.copy(FORMAT_1, tmp_path / "state.json")
    return DiskStore(tmp_path, "/", lock_seconds=0.05)


def written_again(store, folder):
    record.state_file(folder / "again.json").write(store.read())
    return json.loads((folder / "again.json").read_text())


def within(new, old):
    """The part of `new` for which `old` has keys."""
    if isinstance(old, dict):
        return {key: within(new[key], each) for key, each in old.items()}
    if isinstance(old, list):
        return [within(*pair) for pair in zip(new, old, strict=True)]
    return new


def test_a_state_of_format_1_opens_whole(store, tmp_path):
    old, new = json.loads(FORMAT_1.read_text()), written_again(store, tmp_path)
    assert within(new, old) == old | {"version": record.FORMAT_VERSION}


def with_one_field_for_fences(card):
    """A card of format 2 or 3, as format 4 has it."""
    asked = {
        name: card.pop(f"by{name.title()}", None) for name in ("command", "annotation", "finding")
    }
    asked |= card.pop("byWork", {})
    annotated_as = card.pop("annotatedAs", None)
    card["fences"] = {
        source: request | {"askedAs": annotated_as if source == "annotation" else None}
        for source, request in asked.items()
        if request
    }
    use = card.get("use")
    if use and use["stage"] == "clean" and not use["isVouchedFor"]:
        use["stage"] = "unknown"


@pytest.mark.parametrize("sample", [FORMAT_2, FORMAT_3], ids=lambda path: path.stem)
def test_a_state_of_format_2_or_3_opens_whole(store, tmp_path, sample):
    shutil.copy(sample, tmp_path / "state.json")
    old, new = json.loads(sample.read_text()), written_again(store, tmp_path)
    for card in old["health"]["cards"]:
        with_one_field_for_fences(card)
    assert any(card["fences"] for card in old["health"]["cards"])
    assert within(new, old) == old | {"version": record.FORMAT_VERSION}


def test_a_migration_leaves_the_old_file_beside_the_new(store, tmp_path):
    for withdrawn in (True, False):
        with store.update() as state:
            state.withdrawn = withdrawn
    assert json.loads((tmp_path / "state.json").read_text())["version"] == record.FORMAT_VERSION
    assert (tmp_path / "state.json.v1").read_bytes() == FORMAT_1.read_bytes()


def test_a_state_of_format_4_opens_whole(store, tmp_path):
    shutil.copy(FORMAT_4, tmp_path / "state.json")
    assert written_again(store, tmp_path) == json.loads(FORMAT_4.read_text())


@pytest.mark.parametrize("key", ["health", "byCommand", "recoveredAt"])
def test_a_spoilt_key_does_not_drop_its_content_in_silence(store, tmp_path, key):
    (tmp_path / "state.json").write_text(FORMAT_2.read_text().replace(f'"{key}"', '"x"'))
    store.read()
    assert store.problem()


def test_an_update_that_changes_nothing_or_fails_writes_nothing(store, tmp_path):
    def fail_halfway():
        with store.update() as state:
            state.trees.clear()
            raise KeyError

    before = (tmp_path / "state.json").stat()
    with store.update():
        pass
    with pytest.raises(KeyError):
        fail_halfway()
    after = (tmp_path / "state.json").stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\x00", b"[]", b'{"version": 1}', FORMAT_1.read_bytes().replace(b"false", b'"no"')],
)
def test_a_corrupt_state_is_set_aside_and_reported(store, tmp_path, content):
    (tmp_path / "state.json").write_bytes(content)
    assert store.read() == record.State("/")
    (aside,) = tmp_path.glob("state.json.corrupt-*")
    assert aside.read_bytes() == content
    assert str(aside) in store.problem()


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text('{"vers')])
def test_the_second_copy_is_as_current(store, tmp_path, spoil):
    with store.update() as state:
        state.withdrawn = True
    spoil(tmp_path / "state.json")
    assert (store.peek().read(), store.peek().problem()) == (state, None)
    assert (store.read(), store.problem()) == (state, None)
    assert len(store.warnings()) == (spoil is not Path.unlink)
    (tmp_path / "state.copy").unlink()
    assert store.read() == state


def test_a_lost_state_is_reported(tmp_path, caplog):
    store = DiskStore(tmp_path, "/")
    store.read()
    assert "lost" not in caplog.text
    for name in ("state.json", "state.copy"):
        (tmp_path / name).unlink()
    store.read()
    assert "is lost" in caplog.text


def test_a_newer_agents_state_is_refused_and_left_alone(store, tmp_path):
    (tmp_path / "state.json").write_text('{"version": 99}')
    with pytest.raises(BadInput, match="newer agent"):
        store.read()
    assert (tmp_path / "state.json").read_text() == '{"version": 99}'


def test_another_sysroots_state_is_refused_except_in_a_dry_run(store, tmp_path):
    other = DiskStore(tmp_path, "/captures/one")
    with pytest.raises(Refused, match="state_path"):
        other.read()
    assert other.copy_for_dry_run().read().trees == {}


def test_the_lock_is_waited_for_with_a_timeout(store, tmp_path):
    with DiskStore(tmp_path, "/").update(), pytest.raises(Refused, match="held"), store.update():
        pass


def test_a_full_disk_is_a_clear_error_and_loses_nothing(store, tmp_path):
    (tmp_path / "state.new").symlink_to("/dev/full")
    with pytest.raises(BadInput, match="No space left"), store.update() as state:
        state.withdrawn = True
    assert (tmp_path / "state.json").read_bytes() == FORMAT_1.read_bytes()


def test_a_full_disk_still_takes_what_fits_into_the_files(store, tmp_path):
    with store.update() as state:
        state.backend = "qemu+"
    (tmp_path / "state.new").symlink_to("/dev/full")
    with store.update() as state:
        state.spec_traits["small"] = {"x" * 8000}
    assert (DiskStore(tmp_path, "/").read(), store.not_saved()) == (state, None)

    with store.update(urgent=True) as larger:
        larger.spec_traits["large"] = {"x" * 20_000}
    assert (store.read(), "No space left" in store.not_saved()) == (larger, True)
    assert DiskStore(tmp_path, "/").read() == state
    (tmp_path / "state.new").unlink()
    with store.update():
        pass
    assert (DiskStore(tmp_path, "/").read(), store.not_saved()) == (larger, None)


def test_processes_lose_none_of_each_others_updates(tmp_path):
    def add(writer):
        for index in range(20):
            with DiskStore(tmp_path, "/").update() as state:
                state.spec_traits.setdefault("key", set()).add(f"{writer}-{index}")

    context = multiprocessing.get_context("fork")
    writers = [context.Process(target=add, args=(writer,)) for writer in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(DiskStore(tmp_path, "/").read().spec_traits["key"]) == 80


def changeable_parts(value, is_read_only=False):
    """Yield the id of all that can be changed in place. mypy keeps a `Mapping` from that."""
    if dataclasses.is_dataclass(value):
        if not value.__dataclass_params__.frozen:
            yield id(value)
        for field in dataclasses.fields(value):
            is_mapping = "Mapping" in str(field.type)
            yield from changeable_parts(getattr(value, field.name), is_mapping)
    elif isinstance(value, dict | list | set | tuple):
        if not (is_read_only or isinstance(value, tuple)):
            yield id(value)
        for part in value.values() if isinstance(value, dict) else value:
            yield from changeable_parts(part, is_read_only)


@pytest.mark.parametrize("sample", ["state-v3.json", "state-v4.json"])
def test_readers_share_nothing_that_they_could_change(sample, tmp_path):
    shutil.copy(paths.TEST_DATA / sample, tmp_path / "state.json")
    file = state_file(tmp_path / "state.json")
    one, other = file.load(), file.load()
    assert one == other
    assert set(changeable_parts(one)).isdisjoint(changeable_parts(other))
