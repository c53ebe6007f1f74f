"""Scrapes dcgm-exporter, and keeps only the values that are evidence about a GPU."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping

import urllib3
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from node_agent.clients import replies
from node_agent.clients.failures import network_cause
from node_agent.host.attributes import Attributes, parse_address
from node_agent.host.sysroot import Sysroot
from node_agent.model.pci import PciAddress
from node_agent.model.signals import DcgmReading, DcgmValues
from node_agent.policy import dcgm as fields

NVIDIA_GPUS = "proc/driver/nvidia/gpus"

_WANTED = (
    *(fields.DOUBLE_BIT, fields.SINGLE_BIT, fields.LICENCE),
    *(*fields.REMAP_FAILURE, *fields.TEMPERATURE),
)
_UUID = re.compile(r"^GPU UUID:\s*(GPU-[0-9a-f-]+)\s*$", re.MULTILINE)


def scrape(url: str, timeout: float, max_age: float, root: Sysroot) -> DcgmReading:
    try:
        return DcgmReading(parse(_fetch(url, timeout), time.time() - max_age, root))
    except (urllib3.exceptions.HTTPError, OSError) as error:
        return _failed(url, network_cause(error))
    except UselessPageError as error:
        return _failed(url, str(error))


class UselessPageError(ValueError):
    """An exporter's page says nothing about this host's GPUs."""


def parse(text: str, oldest: float, root: Sysroot) -> dict[PciAddress, DcgmValues]:
    """Return each GPU's values. Of its series for MIG instances and pods, the worst counts."""
    if not (samples := list(_samples(text))):
        raise UselessPageError(f"it has none of the counters, such as {fields.TEMPERATURE[0]}")
    address_of = _identifier(root)
    found: dict[PciAddress, dict[str, list[int]]] = {}
    for sample in samples:
        if address := address_of(sample.labels):
            values = found.setdefault(address, {})
            if _is_evidence(sample, oldest):
                values.setdefault(sample.name, []).append(int(sample.value))
    if not found:
        raise UselessPageError("its GPUs' UUIDs are not this host's, so another node answers")
    return {address: _worst(values) for address, values in found.items() if values}


def _fetch(url: str, timeout: float) -> str:
    with (
        urllib3.PoolManager(retries=False, timeout=urllib3.Timeout(total=timeout)) as pool,
        contextlib.closing(pool.request("GET", url, preload_content=False)) as reply,
    ):
        if reply.status != 200:
            raise OSError(0, f"it answers {reply.status}")
        body = replies.read_body(iter(lambda: reply.read1(replies.CHUNK_BYTES), b""), timeout)
    return body.decode("utf-8-sig", errors="replace")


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
    by_uuid = _addresses_by_uuid(root)
    if by_uuid or root.origin == "/":
        return lambda labels: by_uuid.get(labels.get("UUID") or labels.get("uuid", ""))
    return lambda labels: parse_address(labels.get("pci_bus_id", ""))


def _addresses_by_uuid(root: Sysroot) -> dict[str, PciAddress]:
    attributes = Attributes(root)
    addresses = {}
    for name in attributes.names(NVIDIA_GPUS):
        found = _UUID.search(attributes.text(f"{NVIDIA_GPUS}/{name}/information") or "")
        if found and (address := parse_address(name)):
            addresses[found[1]] = address
    return addresses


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
    place = re.sub(r"//[^/]*@", "//", url).partition("?")[0]
    return DcgmReading(
        problem=f"dcgm-exporter at {place} cannot be read ({cause}), so ECC errors and "
        "temperatures go unseen. Check that it runs, and [health] dcgm_url."
    )
