"""Reads the machine into a Host. In the service each source wakes the loop, and fails alone."""

import logging
import time
from collections.abc import Callable, Sequence, Set
from dataclasses import replace

from node_agent.agent.parts import Source
from node_agent.agent.scan_requests import WHOLE_HOST, ScanRequests, Scope
from node_agent.agent.sysfs_source import SysfsSource
from node_agent.conf.nova import USUAL_FILES, USUAL_FOLDERS
from node_agent.conf.settings import Settings
from node_agent.host import (
    folders,
    mdevctl,
    processes,
    recording,
    refusals,
    topo_matrix,
    uevents,
)
from node_agent.host.kernel_log import KernelLog
from node_agent.host.libvirt.source import SYSTEM_URIS, LibvirtSource
from node_agent.host.libvirt.watcher import LibvirtWatcher
from node_agent.host.nameplates import Nameplates
from node_agent.host.nova.source import NovaSource, read_files
from node_agent.host.nova.usual_files import UsualFiles
from node_agent.host.scan import list_functions, read_boot_id, read_cards_again, scan
from node_agent.host.sysroot import open_sysroot
from node_agent.host.vendor.source import VendorFiles, is_ignored
from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.gpu import Gpu
from node_agent.model.host import Hardware, Host
from node_agent.model.nova import NovaReading
from node_agent.model.pci import PciAddress
from node_agent.model.signals import DcgmReading, LogEntry, Signals
from node_agent.model.usage import Holder
from node_agent.model.vendor import VendorReading
from node_agent.model.virt import GuestActivity, LibvirtReading
from node_agent.policy import vendors
from node_agent.policy.classify import GpuRules
from node_agent.policy.health.assess import matters
from node_agent.policy.nova import matching
from node_agent.threads import StillRunning, Trigger, call_with_timeout, spawn

LOG = logging.getLogger(__name__)


def gpu_rules(settings: Settings) -> GpuRules:
    return GpuRules(frozenset(settings.discovery.include), frozenset(settings.discovery.exclude))


class Sources:
    """The core's sources and the features'. Those that can hang are read on other threads."""

    def __init__(
        self, settings: Callable[[], Settings], features: Sequence[Source], keeps_copies: bool
    ) -> None:
        """Refuse a wrong sysroot, before anything else is done."""
        first = settings()
        self.root = open_sysroot(first.discovery.sysroot)
        list_functions(self.root)
        self.recording = recording.read(self.root)
        self.features = features
        self._settings = settings
        self._sysfs = SysfsSource(self.root, settings)
        self._nameplates = Nameplates(self.root)
        self._nova = NovaSource()
        self._usual_nova = UsualFiles(self.root, USUAL_FILES, USUAL_FOLDERS)
        folder = first.vendor_files.directory
        self._vendors = VendorFiles(folder, first.state_path, keeps_copies) if folder else None
        self._log = KernelLog(self.root) if first.health.kernel_log else None
        self._libvirt = None
        self._without_libvirt = LibvirtReading(absent=not first.libvirt.enabled)
        if uris := _libvirt_uris(first):
            self._libvirt = LibvirtWatcher(
                uris, lambda: gpu_rules(settings()), first.libvirt.timeout
            )
        self._scrape_asked = Trigger()
        self._new_scrapes: list[DcgmReading] = []
        self._last: Host | None = None
        self._open_until = 0.0
        self._open: dict[PciAddress, tuple[Holder, ...]] = {}

    def follow(self, requests: ScanRequests, count: Callable[[str, bool], None]) -> None:
        """Ask for a scan on every event. Do this before the first scan, so that none is missed."""

        def on_log_entry(entry: LogEntry) -> None:
            if matters(entry, self._settings().health.rules):
                requests.for_function(entry.device)

        def on_libvirt(functions: Set[PciAddress] | None) -> None:
            if functions is None:
                requests.for_whole_host()
            else:
                requests.for_source("libvirt", functions)

        uevents.listen(requests.for_function)
        if self._libvirt:
            self._libvirt.follow(on_libvirt)
        for source in self.features:
            source.follow(requests)
        if self._log:
            self._log.follow(on_log_entry)
        if folder := self._settings().vendor_files.directory:
            folders.follow(folder, _is_vendor_file, lambda: requests.for_source("vendor files"))
        if self._settings().health.dcgm_url:
            spawn("dcgm", lambda: self._keep_scraping(requests, count))

    def go_without_libvirt(self, known_guests: Set[str]) -> bool:
        """Read the guests from libvirt's files, unless it has started. Return whether it is so.

        Connecting would start libvirt, and with it the guests that start by themselves.
        """
        from node_agent.host.libvirt import saved

        if saved.has_libvirt_started(self.root):
            return False
        if self._settings().libvirt.enabled:
            self._libvirt = None
            more = self._settings().libvirt.definition_folders
            self._without_libvirt = saved.read(self.root, more, known_guests)
        return True

    def resync(self) -> None:
        """Have the sources on other threads read again, without waiting for them."""
        self._scrape_asked.pull()
        if self._libvirt:
            self._libvirt.ask()

    def read_holders_anew(self) -> None:
        """Ask libvirt and the features' sources now, and wait for their answers."""
        self._open_until = 0.0
        if self._libvirt:
            self._libvirt.read_anew()
        for source in self.features:
            source.read_anew()

    def scrape(self) -> DcgmReading | None:
        """Ask dcgm-exporter now, if there is one."""
        options = self._settings().health
        if not options.dcgm_url:
            return None
        from node_agent.host import dcgm

        return dcgm.scrape(options.dcgm_url, options.dcgm_timeout, options.dcgm_max_age, self.root)

    def read(self, scrape: DcgmReading | None = None, scope: Scope = WHOLE_HOST) -> Host:
        """Scan the machine. If sysfs cannot be read, the last scan stands in."""
        settings = self._settings()
        release = settings.nova.release or self.recording.nova_release
        nova = replace(self._read_nova(settings), release=release)
        is_matchable = bool(nova.config and (nova.config.specs or nova.config.aliases))
        try:
            vendor = self._read_vendor_files()
            sysfs = self._sysfs.read(scope, self._rules_with(vendor), is_matchable)
        except AgentError as error:
            if self._last is None:
                raise
            return self.with_holders(replace(self._last, sysfs_problem=str(error)))
        host = self._host_of(sysfs.hardware, vendor)
        saved_links = settings.topology.nvlink_file
        log = self._log.read() if self._log else None
        self._last = replace(
            host,
            nova=nova,
            nameplates=self._nameplates.read(host.gpus),
            functions=sysfs.functions,
            defined_mdevs=mdevctl.read_definitions(self.root),
            saved_links=topo_matrix.read(saved_links) if saved_links else None,
            signals=replace(host.signals, log=log, dcgm=self._dcgm(scrape)),
        )
        self._last = refusals.add_to(self._last, self.root)
        self._last = replace(self._last, open_by=self._open_by(self._last))
        return self.with_holders(self._last)

    def read_ahead(self) -> None:
        """Read all of sysfs for the next scan. Other scans may run meanwhile."""
        vendor = self._last.vendor if self._last else VendorReading()
        self._sysfs.read_ahead(self._rules_with(vendor))

    def read_hardware(self) -> Host:
        """Read sysfs and the vendors' files alone, which needs no other program's answer."""
        vendor = self._read_vendor_files()
        return self._host_of(scan(self.root, self._rules_with(vendor)), vendor)

    def _read_vendor_files(self) -> VendorReading:
        return self._vendors.read() if self._vendors else VendorReading()

    def _rules_with(self, vendor: VendorReading) -> GpuRules:
        return replace(gpu_rules(self._settings()), described=frozenset(map(str, vendor.addresses)))

    def _host_of(self, hardware: Hardware, vendor: VendorReading) -> Host:
        signals = Signals(read_boot_id(self.root))
        return Host(vendors.enrich(hardware, vendor), vendor=vendor, signals=signals)

    def with_holders(self, host: Host) -> Host:
        """Return the host with the latest readings of libvirt and of the features' sources."""
        libvirt = self._libvirt.latest() if self._libvirt else self._without_libvirt
        return replace(host, libvirt=libvirt, readings=tuple(s.read() for s in self.features))

    def with_cards_read_again(self, host: Host) -> Host:
        """Return the host with its GPUs and their vGPUs as they are now."""
        hardware = vendors.enrich(self._sysfs.read_cards_again(host.hardware), host.vendor)
        return replace(host, hardware=hardware, defined_mdevs=mdevctl.read_definitions(self.root))

    def read_card(self, gpu: Gpu) -> Gpu:
        """Return one card as it is now, to whoever is changing it."""
        return read_cards_again(self.root, Hardware((gpu,))).gpus[0]

    def poll(self, requests: ScanRequests) -> None:
        """Ask for a scan of each change that the kernel has not announced. That costs little."""
        log = self._log.read() if self._log else None
        known = self._last.signals.log if self._last else None
        if log != known:
            entries = set(log.entries if log else ())
            for entry in entries.difference(known.entries if known else ()):
                requests.for_function(entry.device)
            requests.for_source("kernel log")
        for card in self._sysfs.changed_cards():
            requests.for_function(card)

    def close(self) -> None:
        if self._libvirt:
            self._libvirt.close()
        if self._log:
            self._log.close()

    def read_activity(self) -> list[GuestActivity]:
        """Ask libvirt what each domain is doing now, or raise."""
        settings = self._settings()
        if not (uris := _libvirt_uris(settings)):
            return []
        read = LibvirtSource(uris).read_activity
        try:
            return call_with_timeout(read, settings.libvirt.timeout, "libvirt-activity")
        except (ConnectionError, StillRunning) as error:
            detail = error if isinstance(error, ConnectionError) else "it does not answer"
            cause = f"libvirt cannot be read ({detail})"
            raise Unreachable("LibvirtUnreachable", cause, "Check that it runs.") from None

    def nova_places(self) -> Sequence[str]:
        """Return the files and folders that Nova reads, whether or not they exist."""
        paths = self._settings().nova.config_files
        return (*USUAL_FILES, *USUAL_FOLDERS) if paths is None else paths

    def nova_files(self) -> Sequence[tuple[str, bytes]]:
        """Return the path and the content of each of Nova's files, or none if one is unreadable."""
        settings = self._settings()
        paths = settings.nova.config_files
        if paths is None and settings.discovery.sysroot:
            return self.recording.nova_files
        try:
            return read_files(self._usual_nova.paths() if paths is None else paths)
        except OSError:
            return ()

    def _read_nova(self, settings: Settings) -> NovaReading:
        if settings.nova.config_files is not None:
            return self._nova.read(settings.nova.config_files)
        # This machine's Nova has nothing to do with another machine's recording.
        if settings.discovery.sysroot:
            return self._nova.parse(self.recording.nova_files)
        return self._usual_nova.read()

    def _open_by(self, host: Host) -> dict[PciAddress, tuple[Holder, ...]]:
        """Find who has a card open that is offered whole. That is slow, so it is done seldom."""
        specs = host.nova.config.specs if host.nova.config else ()
        matched = matching.by_function(specs, host.functions)

        def is_offered_whole(gpu: Gpu) -> bool:
            if host.nova.config:
                return gpu.address in matched
            return self._settings().placement.builds_tree and not gpu.mdev_types

        cards = [g.address for g in host.gpus if g.driver == "nvidia" and is_offered_whole(g)]
        if time.monotonic() >= self._open_until or self._open.keys() != set(cards):
            self._open = processes.by_card(self.root, {card: [card] for card in cards})
            self._open_until = time.monotonic() + self._settings().discovery.interval / 2
        return {card: found for card, found in self._open.items() if found}

    def _dcgm(self, scrape: DcgmReading | None) -> DcgmReading | None:
        """Count each scrape once. After a reset and `unfence`, an old count would fence anew."""
        new = self._new_scrapes
        self._new_scrapes = []
        last = self._last.signals.dcgm if self._last else None
        return scrape or next(iter(new), None) or (last and replace(last, gpus={}))

    def _keep_scraping(self, requests: ScanRequests, count: Callable[[str, bool], None]) -> None:
        while True:
            try:
                if reading := self.scrape():
                    count("dcgm", reading.problem is None)
                    self._new_scrapes = [reading]
                    requests.for_source("dcgm")
            except Exception:
                LOG.exception("Scraping dcgm-exporter failed unexpectedly")
            self._scrape_asked.wait(self._settings().health.dcgm_interval)


def _is_vendor_file(name: str) -> bool:
    """A mounted ConfigMap changes by the renaming of ..data, so that name counts too."""
    return name == "..data" or not is_ignored(name)


def _libvirt_uris(settings: Settings) -> tuple[str, ...]:
    if not settings.libvirt.enabled:
        return ()
    if settings.libvirt.uri:
        return (settings.libvirt.uri,)
    # This machine's guests have nothing to do with another machine's recording.
    return () if settings.discovery.sysroot else SYSTEM_URIS
