"""Scrapes dcgm-exporter, and keeps only the values that are evidence about a GPU."""

import contextlib
import http.client
import re
import socket
import time
from collections.abc import Callable, Iterator, Mapping

import urllib3
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from urllib3.connection import HTTPConnection, HTTPSConnection

from node_agent import files
from node_agent.clients import replies, tls
from node_agent.clients.failures import network_cause
from node_agent.host import nvidia
from node_agent.host.attributes import parse_address
from node_agent.host.sysroot import Sysroot
from node_agent.model.pci import PciAddress
from node_agent.model.signals import DcgmReading, DcgmValues
from node_agent.policy import dcgm as fields
from node_agent.threads import StillRunning, call_with_timeout

MAX_WANTED_BYTES = 2 << 20
"""The limit on the lines that are parsed. The others on the page cost next to nothing."""

_WANTED = (
    *(fields.DOUBLE_BIT, fields.SINGLE_BIT, fields.LICENCE),
    *(*fields.REMAP_FAILURE, *fields.TEMPERATURE),
)
# A real line has under 1 KiB. A far longer one is passed over, like any other that is malformed.
_WANTED_LINE = re.compile(
    rb"^(?:\xef\xbb\xbf)?[ \t]*+((?:%s)\b.{0,16384}+)$" % "|".join(_WANTED).encode(), re.MULTILINE
)


def scrape(url: str, timeout: float, max_age: float, root: Sysroot) -> DcgmReading:
    try:
        return DcgmReading(parse(_wanted_lines(_fetch(url, timeout)), time.time() - max_age, root))
    except (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError) as error:
        return _failed(url, network_cause(error))
    except UselessPageError as error:
        return _failed(url, str(error))


class UselessPageError(ValueError):
    """An exporter's page says nothing about this host's GPUs."""


def parse(text: str, oldest: float, root: Sysroot) -> dict[PciAddress, DcgmValues]:
    """Return each GPU's values. Of its series for MIG instances and pods, the worst counts."""
    address_of = _identifier(root)
    found: dict[PciAddress, dict[str, list[int]]] = {}
    has_counters = False
    for sample in _samples(text):
        has_counters = True
        if address := address_of(sample.labels):
            values = found.setdefault(address, {})
            if _is_evidence(sample, oldest):
                values.setdefault(sample.name, []).append(int(sample.value))
    if not has_counters:
        raise UselessPageError(f"it has none of the counters, such as {fields.TEMPERATURE[0]}")
    if not found:
        raise UselessPageError("its GPUs' UUIDs are not this host's, so another node answers")
    return {address: _worst(values) for address, values in found.items() if values}


def _fetch(url: str, timeout: float) -> bytes:
    """Return the page within `timeout` in all. A socket's own timeout starts anew at each byte."""
    connection, target = _connection(url, timeout)
    opened: list[socket.socket] = []

    def get() -> bytes:
        with contextlib.closing(connection):
            connection.connect()
            opened.extend(filter(None, [connection.sock]))
            if time.monotonic() > deadline:
                raise TimeoutError
            connection.request("GET", target, preload_content=False)
            with contextlib.closing(connection.getresponse()) as reply:
                if reply.status != 200:
                    raise OSError(0, f"it answers {reply.status}")
                chunks = iter(lambda: reply.read1(replies.CHUNK_BYTES), b"")
                return replies.read_body(chunks, timeout)

    deadline = time.monotonic() + timeout
    try:
        return call_with_timeout(get, timeout, "dcgm-request")
    except StillRunning:
        for each in opened:  # This ends the thread, so that slow scrapes do not pile up.
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        raise TimeoutError from None


def _connection(url: str, timeout: float) -> tuple[HTTPConnection, str]:
    """Return a connection that is not open yet, and the path to ask for."""
    with contextlib.suppress(ValueError, http.client.InvalidURL):  # These can quote a password.
        parts = urllib3.util.parse_url(url)
        if parts.host and parts.scheme in (None, "http", "https"):
            host, path = parts.host.strip("[]"), parts.request_uri
            if parts.scheme != "https":
                return HTTPConnection(host, parts.port or 80, timeout=timeout), path
            trust = tls.client_context()
            return HTTPSConnection(
                host, parts.port or 443, timeout=timeout, ssl_context=trust
            ), path
    raise OSError(0, "that is not an HTTP URL")


def _wanted_lines(page: bytes) -> str:
    kept = bytearray()
    for line in _WANTED_LINE.finditer(page):
        kept += line[1] + b"\n"
        if len(kept) > MAX_WANTED_BYTES:
            raise OSError(0, f"its health counters exceed {MAX_WANTED_BYTES >> 20} MiB")
    return files.decode(bytes(kept))


def _samples(text: str) -> Iterator[Sample]:
    """Yield the wanted samples. Each line is parsed alone, so a malformed one spoils no other."""
    for line in map(str.strip, text.splitlines()):
        if line.startswith(_WANTED):
            with contextlib.suppress(ValueError, IndexError):
                for family in text_string_to_metric_families(line):
                    yield from (each for each in family.samples if each.name in _WANTED)


def _is_evidence(sample: Sample, oldest: float) -> bool:
    stale = sample.timestamp is not None and float(sample.timestamp) < oldest
    if stale or not 0 <= sample.value < fields.BLANK:  # NaN is outside the range too.
        return False
    model = sample.labels.get("modelName", "")
    return sample.name != fields.LICENCE or bool(re.fullmatch(fields.VGPU_MODEL, model))


def _identifier(root: Sysroot) -> Callable[[Mapping[str, str]], PciAddress | None]:
    """Return a function that finds the GPU which a sample's labels name.

    Like servers share their bus ids, and the `gpu` index skips cards on other drivers, so only
    the UUID tells a card. A capture has no UUIDs, and its replay goes by the bus id.
    """
    by_uuid = nvidia.addresses_by_uuid(root)
    if by_uuid or root.origin == "/":
        return lambda labels: by_uuid.get(labels.get("UUID") or labels.get("uuid", ""))
    return lambda labels: parse_address(labels.get("pci_bus_id", ""))


def _worst(values: Mapping[str, list[int]]) -> DcgmValues:
    def highest(*names: str) -> int | None:
        return max((each for name in names for each in values.get(name, ())), default=None)

    return DcgmValues(
        double_bit_errors=highest(fields.DOUBLE_BIT),
        single_bit_errors=highest(fields.SINGLE_BIT),
        remap_failures=highest(*fields.REMAP_FAILURE),
        temperature=highest(*fields.TEMPERATURE),
        licensed=all(values[fields.LICENCE]) if fields.LICENCE in values else None,
    )


def _failed(url: str, cause: str) -> DcgmReading:
    place = re.sub(r"//.*@", "//", url).partition("?")[0]
    return DcgmReading(
        problem=f"dcgm-exporter at {place} cannot be read ({cause}), so ECC errors and "
        "temperatures go unseen. Check that it runs, and [health] dcgm_url."
    )
