"""Parses fmpm's JSON. A malformed or inconsistent document raises ValueError."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from node_agent.features.fabric.model import MAX_PARTITIONS, Listing
from node_agent.model.pci import PciAddress

_NOWHERE = PciAddress(0, 0, 0, 0)


def parse_listing(text: str) -> Listing:
    table: dict[int, frozenset[int]] = {}
    bus_ids: dict[PciAddress, int] = {}
    active, short = set(), set()
    with _document(text) as document:
        for partition in _list(document, "partitionInfo", "numPartitions"):
            number = _number(partition["partitionId"])
            gpus = _list(partition, "gpuInfo", "numGpus")
            modules = frozenset(_number(gpu["physicalId"]) for gpu in gpus)
            if number in table or number >= MAX_PARTITIONS or not 0 < len(gpus) == len(modules):
                raise ValueError(f"partition {number} is repeated, out of range or malformed")
            table[number] = modules
            if _number(partition["isActive"]):
                active.add(number)
            for gpu in gpus:
                module, address = gpu["physicalId"], _address(gpu)
                if address and bus_ids.setdefault(address, module) != module:
                    raise ValueError(f"{address} has two module ids")
                # A GPU on its own has no links.
                if len(gpus) > 1 and gpu["numNvLinksAvailable"] < gpu["maxNumNvLinks"]:
                    short.add(number)
    return Listing(table, frozenset(active), bus_ids, frozenset(short))


def parse_failed(text: str) -> tuple[frozenset[PciAddress], bool]:
    """Return the GPUs that have a failed link, and whether any switch has one."""
    with _document(text) as document:
        gpus = map(_address, _list(document, "gpuInfo", "numGpus"))
        return frozenset(filter(None, gpus)), bool(_list(document, "switchInfo", "numSwitches"))


@contextlib.contextmanager
def _document(text: str) -> Iterator[Any]:
    try:
        # Output of the library or a wrapper, or a pasted prompt, may surround the JSON.
        yield json.JSONDecoder().raw_decode(text, max(text.find("{"), 0))[0]
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON, at line {error.lineno}") from None
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from None
    except (TypeError, AttributeError, RecursionError):
        raise ValueError("a field has the wrong type") from None


def _list(parent: Any, name: str, count: str) -> list[Any]:
    entries = list(parent[name] or ())
    if len(entries) != parent[count]:
        raise ValueError(f"{name} does not have {count} entries")
    return entries


def _number(value: Any) -> int:
    if not isinstance(value, int) or not 0 <= value < 1 << 32:
        raise TypeError
    return value


def _address(gpu: Any) -> PciAddress | None:
    """Return the GPU's address, or None. From the H100 on, fmpm gives it empty or as zeros."""
    address = PciAddress.parse(gpu["pciBusId"]) if gpu["pciBusId"] else None
    return None if address == _NOWHERE else address
