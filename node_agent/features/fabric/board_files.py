"""Reads the files that describe a board: a JSON map, `nvidia-smi -q -x` and `fmpm -l`."""

import json
import re
from collections.abc import Iterator
from xml.etree import ElementTree

from node_agent import files
from node_agent.features.fabric import fmpm_documents
from node_agent.features.fabric.model import Listing, ModuleFile
from node_agent.model.errors import BadInput
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.text import one_line

MAX_JSON_BYTES = 1 << 20
MOST_TAGS = 250_000
"""Parsed, a tag or an attribute takes far more memory than its text."""

_START, _END = "<nvidia_smi_log>", "</nvidia_smi_log>"

_Entry = tuple[str, object, PciId | None]


def read_modules(path: str) -> ModuleFile:
    """Read a JSON map or `nvidia-smi -q -x`. A failure is returned in `problem`, not raised."""
    try:
        return _parse(path, files.read_bytes(path))
    except OSError as error:
        cause = error.strerror
    except ValueError as error:
        cause = one_line(str(error), 200)
    return ModuleFile(path, problem=f"The module ids in {path} cannot be read: {cause}.")


def read_listing(path: str) -> Listing:
    try:
        return fmpm_documents.parse_listing(files.read_text(path, MAX_JSON_BYTES))
    except (OSError, ValueError) as error:
        cause = f"Cannot read [fabric] table_file {path}: {getattr(error, 'strerror', error)}"
        raise BadInput("BadTableFile", cause, "Save the output of `fmpm -l` there.") from None


def _parse(path: str, raw: bytes) -> ModuleFile:
    text = files.decode(_unzipped(raw))
    modules: dict[PciAddress, int] = {}
    ids = {}
    for place, value, pci_id in _from_xml(text) if "<nvidia_smi_log" in text else _from_json(text):
        address = PciAddress.parse_typed(place)
        if not re.fullmatch(r"[0-9]{1,3}", str(value).strip()):
            raise ValueError(f"{address} has {value!r} for a module id")
        if modules.setdefault(address, int(str(value))) != int(str(value)):
            raise ValueError(f"{address} has two module ids")
        if pci_id:
            ids[address] = pci_id
    if not modules:
        raise ValueError("it has no module id")
    return ModuleFile(path, modules, ids)


def _unzipped(raw: bytes) -> bytes:
    plain = files.unzipped(raw)
    if len(plain) > files.MAX_BYTES:
        raise ValueError(f"it unpacks to more than {files.MAX_BYTES >> 20} MiB")
    return plain


def _from_json(text: str) -> Iterator[_Entry]:
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(
            f"it is larger than {MAX_JSON_BYTES >> 20} MiB, and is not nvidia-smi's XML"
        )
    try:
        # Objects are read as pairs, since a dict would hide an address that is given twice.
        pairs = json.loads(text, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON, at line {error.lineno}") from None
    except RecursionError:
        pairs = None
    if not isinstance(pairs, tuple):
        raise ValueError('it is not of the form {"0000:53:00.0": 7}')
    return ((address, module, None) for address, module in pairs)


def _from_xml(text: str) -> Iterator[_Entry]:
    """Yield each GPU's entry. Only the root element is parsed, so no entity can be declared."""
    start, end = text.find(_START), text.rfind(_END)
    if not 0 <= start < end:
        raise ValueError("it is truncated")
    if text.count("<") + text.count("=") > MOST_TAGS:
        raise ValueError(f"it has more than {MOST_TAGS:,} tags and attributes")
    try:
        log = ElementTree.fromstring("\n" * text.count("\n", 0, start) + text[start:end] + _END)
    except ElementTree.ParseError as error:
        raise ValueError(f"its XML is malformed: {error}") from None
    for gpu in log.iterfind("gpu"):
        module = gpu.findtext("platformInfo/module_id") or gpu.findtext("gpu_module_id") or ""
        both = re.fullmatch(r"(?:0x)?(\w{4})(\w{4})", gpu.findtext("pci/pci_device_id", "").strip())
        if module.strip() not in ("", "N/A"):
            yield gpu.get("id", ""), module, PciId.parse(f"{both[2]}:{both[1]}") if both else None
