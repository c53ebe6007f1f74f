"""A read-only connection to libvirt. This is the only module that imports libvirt's bindings."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import libvirt

from node_agent.host.libvirt import documents
from node_agent.model.text import one_line
from node_agent.model.virt import (
    CLOUD_HYPERVISOR,
    DomainCapabilities,
    Guest,
    GuestActivity,
    LibvirtView,
    MdevNodeDevice,
    PciNodeDevice,
)
from node_agent.policy.catalogue import VENDORS
from node_agent.policy.classify import GpuRules
from node_agent.threads import spawn

T = TypeVar("T")

LibvirtError: type[Exception] = libvirt.libvirtError

# Node devices with these prefixes come and go with every guest and volume.
_GUEST_CHURN = ("net_", "block_")
_KEEPALIVE_SECONDS, _KEEPALIVE_MISSES = 5, 2
_DOMAIN_EVENTS = (
    libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE,
    libvirt.VIR_DOMAIN_EVENT_ID_DEVICE_ADDED,
    libvirt.VIR_DOMAIN_EVENT_ID_DEVICE_REMOVED,
)
_NODE_DEVICE_EVENTS = (
    libvirt.VIR_NODE_DEVICE_EVENT_ID_LIFECYCLE,
    libvirt.VIR_NODE_DEVICE_EVENT_ID_UPDATE,
)

# libvirt would print each error as well as raise it.
libvirt.registerErrorHandler(lambda *_: None, None)


@functools.cache
def start_event_loop() -> None:
    """Start libvirt's event loop, once. Events and keepalives need it before any connection."""

    def run() -> None:
        while True:
            libvirt.virEventRunDefaultImpl()

    libvirt.virEventRegisterDefaultImpl()
    spawn("libvirt-events", run)


class Session:
    """One read-only connection to a libvirt URI."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.lacks_node_devices = False
        """Whether the last listing of node devices failed, although the driver supports it."""
        self._connection = libvirt.openReadOnly(uri)
        self._undo: list[Callable[[], object]] = []
        self._static: LibvirtView | None = None
        self._non_gpus: set[tuple[str, GpuRules]] = set()

    def subscribe(self, wake: Callable[[str | None], None]) -> None:
        """Call `wake` on libvirt's events, with the node device's name if it is about one.

        A kind of event that the driver does not support is skipped.
        """
        connection = self._connection

        def on_event(*_: object) -> None:
            wake(None)

        def on_node_device(_connection: object, device: Any, *_: object) -> None:
            if not device.name().startswith(_GUEST_CHURN):
                self._non_gpus = set()
                wake(device.name())

        with contextlib.suppress(LibvirtError):
            # A driver inside this process refuses the keepalive. It has no connection to lose,
            # and would never free the close callback.
            connection.setKeepAlive(_KEEPALIVE_SECONDS, _KEEPALIVE_MISSES)
            connection.registerCloseCallback(on_event, None)
            self._undo.append(connection.unregisterCloseCallback)
        for event in _DOMAIN_EVENTS:
            with contextlib.suppress(LibvirtError):
                handle = connection.domainEventRegisterAny(None, event, on_event, None)
                self._undo.append(functools.partial(connection.domainEventDeregisterAny, handle))
        for event in _NODE_DEVICE_EVENTS:
            with contextlib.suppress(LibvirtError):
                handle = connection.nodeDeviceEventRegisterAny(None, event, on_node_device, None)
                undo = functools.partial(connection.nodeDeviceEventDeregisterAny, handle)
                self._undo.append(undo)

    def close(self) -> None:
        """Deregister the callbacks, whose references would keep the socket open, and close it."""
        for step in (*self._undo, self._connection.close):
            with contextlib.suppress(LibvirtError):
                step()

    def read(self, rules: GpuRules) -> LibvirtView:
        if self._static is None or self._static.warnings:
            self._static = self._read_static()
        warnings = list(self._static.warnings)
        devices = self._read_node_devices(rules, warnings)
        functions = [each for each in devices or () if isinstance(each, PciNodeDevice)]
        mdevs = [each for each in devices or () if isinstance(each, MdevNodeDevice)]
        guests = filter(None, map(_read_guest, self._connection.listAllDomains()))
        return replace(
            self._static,
            guests=tuple(sorted(guests, key=lambda guest: guest.id)),
            pci_devices=(
                None if devices is None else tuple(sorted(functions, key=lambda f: f.address))
            ),
            mdevs=tuple(sorted(mdevs, key=lambda mdev: mdev.uuid)),
            warnings=tuple(warnings),
        )

    def read_activity(self) -> list[GuestActivity]:
        return [*filter(None, map(_read_activity, self._connection.listAllDomains()))]

    def _read_static(self) -> LibvirtView:
        """Read the values that change only when the daemon restarts."""
        connection = self._connection
        warnings: list[str] = []
        backend = connection.getType().lower()
        capabilities = connection.getCapabilities()
        kind = _optional(self._read_domain_capabilities, "domain capabilities", warnings)
        kind = kind or documents.parse_host_kind(capabilities)
        if backend == CLOUD_HYPERVISOR:  # Its host capabilities call the domain type "kvm".
            kind = replace(kind, hypervisor_type=CLOUD_HYPERVISOR)
        return LibvirtView(
            backend=backend,
            hostname=_optional(connection.getHostname, "host name", warnings),
            version=_version(_optional(connection.getLibVersion, "version", warnings)),
            hypervisor_version=_version(
                _optional(connection.getVersion, "hypervisor version", warnings)
            ),
            cells=documents.parse_cells(capabilities),
            domain_capabilities=kind,
            warnings=tuple(warnings),
        )

    def _read_domain_capabilities(self) -> DomainCapabilities:
        try:
            document = self._connection.getDomainCapabilities()
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_OPERATION_DENIED:
                raise
            # Most releases refuse this one call on a read-only connection.
            with contextlib.closing(libvirt.open(self.uri)) as writable:
                document = writable.getDomainCapabilities()
        return documents.parse_domain_capabilities(document)

    def _read_node_devices(
        self, rules: GpuRules, warnings: list[str]
    ) -> list[PciNodeDevice | MdevNodeDevice] | None:
        kinds = (
            libvirt.VIR_CONNECT_LIST_NODE_DEVICES_CAP_PCI_DEV
            | libvirt.VIR_CONNECT_LIST_NODE_DEVICES_CAP_MDEV
        )
        # A server has hundreds of functions, so those that are not GPUs are read only once.
        non_gpus = self._non_gpus
        earlier = len(warnings)
        listed = _optional(lambda: self._connection.listAllDevices(kinds), "node devices", warnings)
        self.lacks_node_devices = len(warnings) > earlier
        if listed is None:
            return None
        devices = {}
        for handle in listed:
            name = handle.name()
            if (name, rules) not in non_gpus:
                read = functools.partial(_read_node_device, handle)
                devices[name] = _optional(read, f"node device {name}", warnings)
        functions = {n: found for n, found in devices.items() if isinstance(found, PciNodeDevice)}
        gpus = {found.address for found in functions.values() if _could_be_gpu(found, rules)}
        for name, function in functions.items():
            # A VF's id and class can differ from its card's.
            if function.address not in gpus and function.physfn not in gpus:
                non_gpus.add((name, rules))
                del devices[name]
        return [device for device in devices.values() if device]


def _read_node_device(handle: Any) -> PciNodeDevice | MdevNodeDevice | None:
    return documents.parse_node_device(handle.XMLDesc())


def _could_be_gpu(device: PciNodeDevice, rules: GpuRules) -> bool:
    if device.pci_class is None:  # Old releases give no class.
        return device.id.vendor in VENDORS or device.id in rules.include
    return rules.is_gpu(device.id, device.pci_class)


def _read_guest(domain: Any) -> Guest | None:
    """Return a guest, or None if it has gone. Other errors propagate, since it may hold a GPU."""
    try:
        running = bool(domain.isActive())
        definitions = [domain.XMLDesc()]
        if running:
            definitions.append(domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE))
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
            return None
        raise
    return documents.parse_guest(definitions, running)


def _read_activity(domain: Any) -> GuestActivity | None:
    try:
        is_running = domain.state()[0] == libvirt.VIR_DOMAIN_RUNNING
        return documents.parse_activity(domain.XMLDesc(), is_running, _has_job(domain))
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
            return None
        raise


def _has_job(domain: Any) -> bool:
    try:
        return bool(domain.jobInfo()[0] != libvirt.VIR_DOMAIN_JOB_NONE)
    except libvirt.libvirtError as error:
        # The driver has no jobs, or the domain is shut off.
        if error.get_error_code() in (
            libvirt.VIR_ERR_NO_SUPPORT,
            libvirt.VIR_ERR_OPERATION_INVALID,
        ):
            return False
        raise


def _optional(read: Callable[[], T], what: str, warnings: list[str]) -> T | None:
    """Return `read()`, or None on failure. Warn unless it is unsupported or the device has gone."""
    try:
        return read()
    except (libvirt.libvirtError, ValueError) as error:
        code = error.get_error_code() if isinstance(error, libvirt.libvirtError) else None
        if code not in (libvirt.VIR_ERR_NO_SUPPORT, libvirt.VIR_ERR_NO_NODE_DEVICE):
            warnings.append(one_line(f"libvirt gives no {what}: {error}"))
        return None


def _version(number: int | None) -> str | None:
    return f"{number // 1_000_000}.{number // 1000 % 1000}.{number % 1000}" if number else None
