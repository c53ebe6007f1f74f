"""Parses libvirt's XML. An invalid document raises ValueError."""

import contextlib
import re
from datetime import UTC, datetime
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from node_agent.model.pci import PciAddress, PciId
from node_agent.model.text import one_line
from node_agent.model.virt import (
    DomainCapabilities,
    Guest,
    GuestActivity,
    MdevNodeDevice,
    NumaCell,
    PciNodeDevice,
    Tenant,
)

_QEMU_ARGUMENT = "{http://libvirt.org/schemas/domain/qemu/1.0}arg"
_NOVA = "{http://openstack.org/xmlns/libvirt/nova/"
_UUID = r"[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}"
# A property of a device, in QEMU's key=value form, as JSON, or in `-set device.ID.host=`.
_RAW_SOURCE = re.compile(r'(?:^|[,.{\s])"?(host|sysfsdev)"?\s*[=:]\s*"?([^,"\s}]+)')
# QEMU reads each part as a number of any width, and the domain may be left out.
_RAW_ADDRESS = re.compile(
    r"(?:(?:0x)?([0-9a-f]+):)?(?:0x)?([0-9a-f]+):(?:0x)?([0-9a-f]+)\.0*([0-7])"
)


def parse_guest(documents: list[str], running: bool) -> Guest:
    """Parse a guest's definitions.

    A running guest holds the devices of both its live definition and the one for its next boot.
    """
    domains = [_parse(document) for document in documents]
    functions: set[PciAddress] = set()
    ports: set[PciAddress] = set()
    mdevs: set[str] = set()
    for domain in domains:
        for path, found in (
            ("hostdev[@type='pci']", functions),
            ("interface[@type='hostdev']", ports),
        ):
            for source in domain.iterfind(f"devices/{path}/source/address"):
                if source.get("type", "pci") == "pci":
                    found.add(_source_address(source))
        for source in domain.iterfind("devices/hostdev[@type='mdev']/source/address"):
            mdevs.add(one_line(source.get("uuid", "")).lower())
        for argument in domain.iter(_QEMU_ARGUMENT):
            _add_raw_device(argument.get("value", "").lower(), functions, mdevs)
    return Guest(
        id=one_line(domains[0].findtext("uuid", "")),
        name=one_line(domains[0].findtext("name", ""), 200),
        running=running,
        pci_devices=frozenset(functions | ports),
        mdevs=frozenset(filter(None, mdevs)),
        ports=frozenset(ports),
        vcpus=_count(domains[0].findtext("vcpu")) or 0,
        # libvirt always reports KiB. This rounds up to MiB.
        memory_mib=-(-(_count(domains[0].findtext("memory")) or 0) // 1024),
        tenant=_tenant(domains[0]),
    )


def parse_activity(document: str, is_running: bool, has_job: bool) -> GuestActivity:
    domain = _parse(document)
    defined_at = None
    if (instance := _nova_metadata(domain)) is not None:
        defined_at = 0.0
        with contextlib.suppress(ValueError):
            stated = datetime.fromisoformat(instance.findtext("{*}creationTime", ""))
            defined_at = stated.replace(tzinfo=UTC).timestamp()
    has_job |= domain.find("devices/disk/mirror") is not None
    return GuestActivity(one_line(domain.findtext("uuid", "")), is_running, has_job, defined_at)


def _nova_metadata(domain: Element) -> Element | None:
    found = (each for each in domain.iterfind("metadata/*") if each.tag.startswith(_NOVA))
    return next(found, None)


def _tenant(domain: Element) -> Tenant:
    if (instance := _nova_metadata(domain)) is None:
        return Tenant()
    texts = (
        instance.findtext("{*}name"),
        _attribute(instance, "{*}flavor", "name"),
        instance.findtext("{*}owner/{*}project"),
        _attribute(instance, "{*}owner/{*}project", "uuid"),
    )
    # Nova writes N/A for a name that it does not have at hand.
    return Tenant(*(one_line(each, 255) if each and each != "N/A" else None for each in texts))


def _add_raw_device(argument: str, functions: set[PciAddress], mdevs: set[str]) -> None:
    """Add a device that is passed on QEMU's command line, which libvirt does not track."""
    if "vfio-pci" not in argument and not argument.startswith("device."):
        return
    for _, value in _RAW_SOURCE.findall(argument):
        name = value.rstrip("/").rpartition("/")[2]
        if re.fullmatch(_UUID, name):
            mdevs.add(name)
        elif found := _RAW_ADDRESS.fullmatch(name):
            functions.add(PciAddress(*(int(part or "0", 16) for part in found.groups())))


def _source_address(source: Element) -> PciAddress:
    parts = (source.get(name, "0") for name in ("domain", "bus", "slot", "function"))
    return PciAddress(*(int(part, 16 if part.lower().startswith("0x") else 10) for part in parts))


def parse_node_device(document: str) -> PciNodeDevice | MdevNodeDevice | None:
    device = _parse(document)
    if (pci := device.find("capability[@type='pci']")) is not None:
        return _pci_device(device, pci)
    if (mdev := device.find("capability[@type='mdev']")) is not None:
        return _mdev(device, mdev)
    return None


def _pci_device(device: Element, pci: Element) -> PciNodeDevice:
    pci_class = pci.findtext("class")
    return PciNodeDevice(
        PciAddress(*(int(pci.findtext(tag, "")) for tag in ("domain", "bus", "slot", "function"))),
        PciId.parse(f"{_attribute(pci, 'vendor', 'id')}:{_attribute(pci, 'product', 'id')}"),
        pci_class=int(pci_class, 16) >> 8 if pci_class else None,
        driver=device.findtext("driver/name"),
        numa_node=_count(_attribute(pci, "numa", "node")),
        iommu_group=_count(_attribute(pci, "iommuGroup", "number")),
        mdev_available={
            kind.get("id", ""): _count(kind.findtext("availableInstances"))
            for kind in pci.iterfind("capability[@type='mdev_types']/type")
        },
        physfn=_physfn(pci),
    )


def _physfn(pci: Element) -> PciAddress | None:
    address = pci.find("capability[@type='phys_function']/address")
    if address is None:
        return None
    return PciAddress(*(int(address.get(n, ""), 16) for n in ("domain", "bus", "slot", "function")))


def _mdev(device: Element, mdev: Element) -> MdevNodeDevice:
    # Before libvirt 7.3 the UUID is only in the name.
    uuid = re.search(_UUID, (mdev.findtext("uuid") or device.findtext("name", "")).lower())
    if not uuid:
        raise ValueError("it has no UUID")
    # A defined mdev whose parent is gone hangs off "computer", but keeps the parent's address.
    stated = re.sub(r"[:.]", "_", mdev.findtext("parent_addr", ""))
    parents = map(PciAddress.from_node_device, (device.findtext("parent", ""), f"pci_{stated}"))
    return MdevNodeDevice(
        uuid[0].replace("_", "-"), _attribute(mdev, "type", "id"), next(filter(None, parents), None)
    )


def parse_cells(capabilities: str) -> tuple[NumaCell, ...]:
    cells = []
    for cell in _parse(capabilities).iterfind("host/topology/cells/cell"):
        kibibytes = _count(cell.findtext("memory"))
        memory = None if kibibytes is None else kibibytes // 1024
        cells.append(NumaCell(int(cell.get("id", "")), len(cell.findall("cpus/cpu")), memory))
    return tuple(sorted(cells, key=lambda cell: cell.id))


def parse_host_kind(capabilities: str) -> DomainCapabilities:
    """Return the architecture and domain type, for a driver without domain capabilities."""
    root = _parse(capabilities)
    arch = root.findtext("host/cpu/arch")
    types = [
        domain.get("type")
        for guest in root.iterfind("guest/arch")
        if guest.get("name") == arch
        for domain in guest.iterfind("domain")
    ]
    return DomainCapabilities(arch, "kvm" if "kvm" in types else next(iter(types), None))


def parse_domain_capabilities(document: str) -> DomainCapabilities:
    root = _parse(document)
    return DomainCapabilities(
        arch=root.findtext("arch"),
        hypervisor_type=root.findtext("domain"),
        devices=tuple(each.tag for each in root.iterfind("devices/*[@supported='yes']")),
        cpu_modes=tuple(
            each.get("name", "") for each in root.iterfind("cpu/mode[@supported='yes']")
        ),
        features=tuple(each.tag for each in root.iterfind("features/*[@supported='yes']")),
    )


def _parse(document: str) -> Element:
    try:
        return ElementTree.fromstring(document)
    except ElementTree.ParseError as error:
        raise ValueError(f"its XML is malformed: {error}") from None


def _attribute(parent: Element, tag: str, name: str) -> str | None:
    child = parent.find(tag)
    return None if child is None else child.get(name)


def _count(text: str | None) -> int | None:
    return int(text) if text and text.strip().isdecimal() else None
