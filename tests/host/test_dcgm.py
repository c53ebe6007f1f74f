import threading
import time

import pytest

from lab import faults
from lab.servers.loopback import Loopback, QuietHandler
from node_agent.clients import replies
from node_agent.host import dcgm
from node_agent.host.sysroot import open_sysroot
from node_agent.model.signals import DcgmValues

A2, ONE = "0000:17:00.0", "0000:b1:00.0"


@pytest.fixture
def scraping(scan, exporter):
    scan.configure(dcgm_url=exporter.url)
    return scan


@pytest.fixture
def parsed(shared, host):
    def parse(name, **uuids):
        for bus, uuid in uuids.items():
            folder = host.root / f"proc/driver/nvidia/gpus/0000:{bus}:00.0"
            host.write(folder, information=f"Model: \t\t NVIDIA\nGPU UUID: \t {uuid}\nIRQ: \t 9")
        text = (shared / f"samples/dcgm/{name}.prom").read_text()
        values = dcgm.parse(text, 0, open_sysroot(str(host.root)))
        return {str(address): each for address, each in values.items()}

    return parse


def test_real_output_with_bus_ids(parsed):
    found = parsed("p5-8x-h100")
    assert [each[5:7] for each in found] == ["53", "64", "75", "86", "97", "a8", "b9", "ca"]
    assert found["0000:53:00.0"] == DcgmValues(temperature=30)
    assert parsed("l40s-guest") == {"0000:00:07.0": DcgmValues(remap_failures=0, temperature=32)}
    assert parsed("a100-10c-vgpu-guest") == {"0000:03:00.0": DcgmValues(licensed=False)}


def test_older_exporters_are_matched_by_uuid_and_never_by_index(parsed):
    with pytest.raises(dcgm.UselessPageError):
        parsed("2x-t4-old-exporter")
    second, mig = (
        "GPU-5f587dd4-6505-0873-c6db-8324dbfe5ba9",
        "GPU-7099682b-a20d-2bcc-74ab-b9060454d81e",
    )
    assert parsed("2x-t4-old-exporter", b1=second) == {ONE: DcgmValues(temperature=52)}
    assert parsed("a100-mig", ca=mig) == {"0000:ca:00.0": DcgmValues(temperature=37)}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"ECC_DBE_VOL_TOTAL": 1}, "Unhealthy DoubleBitEcc"),
        ({"ROW_REMAP_FAILURE": 1}, "Unhealthy RowRemapFailed"),
        ({"ROW_REMAP_FAILED": 1}, "Unhealthy RowRemapFailed"),
        ({"GPU_TEMP_CELSIUS": 86}, "Degraded Overheated"),
        ({"GPU_TEMP_LIMIT": 99, "GPU_TEMP": 30}, None),
        ({"ECC_SBE_VOL_TOTAL": "1e0"}, "Degraded SingleBitEcc"),
        ({"GPU_TEMP": 86}, "Degraded Overheated"),
        ({"VGPU_LICENSE_STATUS": 0, "model": "NVIDIA A10-24Q"}, "Degraded Unlicensed"),
        ({"GPU_TEMP": 85, "MEM_COPY_UTIL": 100, "VGPU_LICENSE_STATUS": 0}, None),
        ({"ECC_DBE_VOL_TOTAL": 0x7FFFFFFFFFFFFFF2, "GPU_TEMP": 0x7FFFFFF0}, None),
        ({"ECC_DBE_VOL_TOTAL": "NaN", "GPU_TEMP": "N/A", "ECC_SBE_VOL_TOTAL": ""}, None),
        ({"ECC_DBE_VOL_TOTAL": f"1 {(time.time() - 3600) * 1000:.0f}"}, None),
        (
            {"GPU_TEMP": "+Inf", "ECC_SBE_VOL_TOTAL": '}"', "ECC_DBE_VOL_TOTAL": 2},
            "Unhealthy DoubleBitEcc",
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_thresholds(scraping, exporter, values, expected):
    exporter.show(ONE, **values)
    assert scraping().faults == ({ONE: expected} if expected else {})


def test_thresholds_are_options(scan, exporter):
    scan.configure(dcgm_url=exporter.url, max_temperature=60, max_double_bit_errors=1)
    exporter.show(ONE, GPU_TEMP=61, ECC_DBE_VOL_TOTAL=1)
    assert scan().faults == {ONE: "Degraded Overheated"}


def test_no_evidence_neither_raises_nor_clears(scraping, exporter):
    exporter.show(ONE, GPU_TEMP=90)
    hot = scraping().faults
    exporter.show(A2, GPU_TEMP=40)
    assert scraping(600).faults == hot
    exporter.status = 500
    assert scraping(600).faults == hot
    assert "answers 500" in scraping.health.notes[0]
    exporter.status = 200
    exporter.show(ONE, GPU_TEMP=84)
    assert scraping().faults == hot
    exporter.show(ONE, GPU_TEMP=82)
    assert (scraping().faults, scraping.health.notes) == ({}, ())


def test_a_double_bit_error_stays_until_unfence_and_only_a_new_one_returns(
    mixed, scraping, exporter
):
    exporter.show(ONE, ECC_DBE_VOL_TOTAL=1)
    assert scraping().clear_faults(ONE)(60).fenced == set()
    exporter.show(ONE, ECC_DBE_VOL_TOTAL=2)
    scraping()
    faults.boot(mixed)
    exporter.show(ONE, ECC_DBE_VOL_TOTAL=0)
    assert scraping()(9000).fenced == {ONE}
    assert scraping.clear_faults(ONE).fenced == set()


def test_another_nodes_card_at_the_same_bus_id_fences_nothing(mixed, scraping, exporter):
    mixed.write(mixed.root / f"proc/driver/nvidia/gpus/{A2}", information="GPU UUID: \t GPU-aa")
    for address in (A2, ONE):
        exporter.show(address, uuid="GPU-bb", ECC_DBE_VOL_TOTAL=1)
        assert (scraping().faults, "another node" in scraping.health.notes[0]) == ({}, True)
    exporter.show(A2, uuid="GPU-aa", ECC_DBE_VOL_TOTAL=1)
    assert scraping().fenced == {A2}


def test_a_wrong_server_or_an_endless_answer_is_named(scraping, exporter):
    useless = ("", "<html>", 'DCGM_FI_DEV_SM_CLOCK{gpu="0"} 210')
    endless = ("#" * (replies.MAX_BYTES + 1), "16 MiB")
    for text, cause in (*((each, "none of the counters") for each in useless), endless):
        exporter.text = text
        assert cause in scraping().health.notes[0]


@pytest.mark.parametrize(
    "start",
    [
        b"",
        b"HTTP/1.1 200 OK\r\nServer: ",
        b"HTTP/1.0 200 OK\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n",
    ],
    ids=["status", "headers", "body", "chunk size"],
)
def test_an_exporter_that_drips_is_hung_up_on(host, start):
    hung_up = threading.Event()

    class Dripping(QuietHandler):
        def do_GET(self):  # noqa: N802
            try:
                self.wfile.write(start)
                for _ in range(400):
                    self.wfile.write(b"1")
                    time.sleep(0.05)
            except OSError:
                hung_up.set()

    with Loopback(Dripping) as server:
        reading = dcgm.scrape(server.url, 0.3, 60, open_sysroot(str(host.root)))
        assert "timed out" in reading.problem
        assert hung_up.wait(10)


@pytest.mark.parametrize("url", ["http://user:SECRET/x@127.0.0.1:1", "ftp://user:SECRET@127.0.0.1"])
def test_a_malformed_url_is_named_without_its_password(host, url):
    problem = dcgm.scrape(url, 1, 60, open_sysroot(str(host.root))).problem
    assert ("not an HTTP URL" in problem, "SECRET" in problem) == (True, False)
