import json
import os

import pytest

from lab import paths
from node_agent.host.vendor import budget, document
from node_agent.host.vendor.source import MAX_BYTES, VendorFiles

SAMPLE = (paths.TEST_DATA / "vendor-file.json").read_text()
ONE = (
    '{"vendor": "v", "model": "m // no comment", "uuid": "u", "minor": "1",'
    ' "resources": {"a": "1"}}'
)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "vendors").mkdir()
    (tmp_path / "vendors/a.json").write_text(SAMPLE)
    return tmp_path / "vendors"


@pytest.fixture
def read(folder, tmp_path):
    """Return a function that reads with a new reader each time, as after a restart."""
    return lambda: VendorFiles(str(folder), str(tmp_path / "state"), keeps_copies=True).read()


@pytest.mark.parametrize(
    "text",
    [
        f"[{ONE}]",
        f'// a "comment\n/* and\nanother */ # and this\n{ONE}',
        ONE.replace("resources", "resourece").replace('"1"', "1"),
        ONE.replace('"uuid"', '"status": null, "UUID"').replace("}}", ",},\r\n}"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_forms_of_a_file(text, encoding):
    (device,) = document.parse("f", text.encode(encoding))
    assert (device,) == document.parse("f", ONE.encode())
    assert (device.model, device.minor, device.resources) == ("m // no comment", 1, (("a", "1"),))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1"),
        (SAMPLE[:200], f"line {len(SAMPLE[:200].splitlines())}"),
        (SAMPLE.replace('"48Gi"', '"48 GB"'), "no quantity"),
        (SAMPLE.replace('"minor": "1"', '"minor": "one"'), "device 2: minor"),
        (SAMPLE.replace("true}", '"maybe"}'), "healthy"),
        (SAMPLE.replace('"uuid"', '"id"'), "uuid is missing"),
        (" " * MAX_BYTES + SAMPLE, "larger than 1 MiB"),
        ("[" * 100_000, "too deeply"),
        (json.dumps([json.loads(ONE)] * 257), "more than 256 devices"),
        (json.dumps(json.loads(ONE) | {"topology": {"p2pLinks": [{}] * 257}}), "256 links"),
        (json.dumps(json.loads(ONE) | {"resources": dict.fromkeys(range(33), 1)}), "32 resources"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named_and_its_last_good_content_stays(folder, read, text, cause):
    good = read().devices
    (folder / "a.json").write_text(text)
    (folder / "b").write_text(ONE)
    reading = read()
    assert (reading.devices[:2], len(reading.devices)) == (good, 3)
    (finding,) = reading.findings
    assert ("a.json" in finding.message, cause in finding.message) == (True, True), finding
    (folder / "a.json").unlink()
    read()
    (folder / "a.json").write_text(text)
    assert len(read().devices) == 1


def test_temporaries_are_ignored_and_a_lost_folder_is_not_an_empty_one(folder, read):
    for name in (".a.json", "a.json~", "a.json.tmp", "a.json.tmp8231", "a.json.swp", "#a.json#"):
        (folder / name).write_text("{")
    assert (len(read().devices), read().findings) == (2, ())
    os.mkfifo(folder / "pipe")
    (folder / "copy.json").write_text(SAMPLE)
    assert (len(read().devices), len(read().findings)) == (2, 3)
    folder.rename(folder.with_name("away"))
    assert (len(read().devices), "cannot be read" in read().findings[0].message) == (2, True)


def test_a_bus_id_makes_a_gpu_of_any_vendors_card_but_never_of_a_disk(host, folder, discover):
    for bus in ("91", "92"):
        host.add(f"0000:{bus}:00.0", "cabc:0370", "0b4000")
    disk = json.loads(ONE) | {"topology": {"busID": "0000:03:00.0"}}
    (folder / "b.json").write_text(json.dumps(disk))
    found = discover(host, f"[vendor_files]\ndirectory = {folder}\n")
    assert [(each["vendor"], each["model"]) for each in found["gpuDevices"]] == [
        ("examplechip", "EX-200 Pro")
    ] * 2
    assert found["gpu"]["topology"][0] == {
        "pciAddress": "0000:91:00.0",
        "clique": 0,
        "links": "X EXLINK",
    }


def test_a_flood_of_files_crowds_out_no_small_one_and_hides_no_broken_card(folder, read):
    for number in range(6):
        devices = [json.loads(ONE) | {"uuid": f"{number}-{n}"} for n in range(256)]
        if number == 5:
            devices[-1] |= {"topology": {"busID": "0000:b1:00.0"}, "status": {"healthy": False}}
        (folder / f"{number}.json").write_text(json.dumps(devices))
    reading = read()
    assert len(reading.devices) <= budget.MOST_DEVICES
    assert sum(each.file == "a.json" for each in reading.devices) == 2
    assert [each.healthy for each in reading.devices if each.file == "5.json"] == [False]
    assert ["1,024 devices in all" in each.message for each in reading.findings] == [True] * 3
    for number in range(3):
        (folder / f"{number}.json").unlink()
    assert (len(read().devices), read().findings) == (2 + 3 * 256, ())
