"""The service's eyes on the machine. Each source wakes it, and fails alone."""

import logging
from collections.abc import Callable
from dataclasses import replace

from oslo_config import cfg

from node_agent.agent import survey
from node_agent.agent.builder import gpu_rules
from node_agent.conf import health
from node_agent.features.kubelet import settings
from node_agent.features.kubelet.source import PodWatcher
from node_agent.host import folders, timeouts, uevents
from node_agent.host.attributes import Attributes
from node_agent.host.kernel_log import KernelLog
from node_agent.host.libvirt.watcher import LibvirtWatcher
from node_agent.host.scan import read_boot_id
from node_agent.host.sysroot import open_sysroot
from node_agent.host.vendor.source import is_ignored
from node_agent.host.vitals import read_vitals
from node_agent.model.errors import AgentError
from node_agent.model.gpu import Gpu
from node_agent.model.host import Host
from node_agent.model.signals import DcgmReading, LogEntry, Signals
from node_agent.policy.health.assess import matters
from node_agent.publish.metrics import Metrics
from node_agent.threads import Trigger, spawn

LOG = logging.getLogger(__name__)


class Sensors:
    def __init__(
        self, conf: cfg.ConfigOpts, metrics: Metrics, wake: Callable[[], None], dry_run: bool
    ) -> None:
        self._conf = conf
        self._metrics = metrics
        self._wake = wake
        self._root = open_sysroot(conf.discovery.sysroot)
        self._surroundings = survey.Surroundings(conf, self._root)
        self._scanner = survey.Scanner(conf, self._root, keeps_copies=not dry_run)
        self._host = survey.Scanner(conf, self._root).scan()
        self._log = KernelLog(self._root) if conf.health.kernel_log else None
        self._scrape_asked = Trigger()
        self._scrapes: list[DcgmReading] = []
        self._dcgm: DcgmReading | None = None
        socket = settings.pod_resources_socket(conf)
        self.pods = PodWatcher(socket, lambda: conf.kubelet.interval, wake) if socket else None
        self._libvirt = None
        if uris := survey.libvirt_uris(conf):
            self._libvirt = LibvirtWatcher(
                uris, lambda: gpu_rules(conf), conf.libvirt.timeout, wake
            )

    def start(self) -> None:
        """Listening comes before the first look, so that nothing falls between them."""
        uevents.listen(self._wake)
        if self._libvirt:
            self._libvirt.start()
        if self.pods:
            self.pods.start()
        if self._log:
            self._log.follow(self._on_log_entry)
        if folder := self._conf.vendor_files.directory:
            # A mounted ConfigMap changes by the renaming of ..data.
            folders.follow(
                folder, lambda name: name == "..data" or not is_ignored(name), self._wake
            )
        if self._conf.health.dcgm_url:
            spawn("dcgm", self._scrape_for_ever)

    def look_again(self) -> None:
        """For the sources that are read on threads of their own."""
        self._scrape_asked.pull()
        if self._libvirt:
            self._libvirt.look_again()

    def read(self) -> Host:
        reading = self._libvirt.latest() if self._libvirt else survey.read_libvirt(self._conf)
        try:
            scanned = self._scanner.scan()
        except AgentError as error:
            host = replace(self._host, libvirt=reading, sysfs_problem=str(error))
        else:
            host = self._surroundings.around(
                replace(scanned, libvirt=reading, signals=self._signals())
            )
            self._host = host
        if self.pods:
            host = replace(host, pods=self.pods.latest)
        self._metrics.count_sources(host)
        return host

    def vitals_have_changed(self) -> bool:
        """Far cheaper than a look, so it can be asked more often."""
        attributes = Attributes(self._root)
        host = self._host
        if host.hardware.unidentified or (self._log and self._log.read() != host.signals.log):
            return True
        return any(self._has_changed(gpu, attributes) for gpu in host.gpus)

    def _has_changed(self, gpu: Gpu, attributes: Attributes) -> bool:
        device = self._root.origin, gpu.address
        try:
            found = timeouts.read(device, lambda: read_vitals(attributes, gpu.address))
        except TimeoutError:
            return True
        return found != (gpu.health, gpu.vitals)

    def _signals(self) -> Signals:
        # A scrape counts once. After a reset and `unfence`, its old count would fence anew.
        fresh, self._scrapes = self._scrapes, []
        self._dcgm = fresh[-1] if fresh else self._dcgm and replace(self._dcgm, gpus={})
        return Signals(
            read_boot_id(self._root), self._log.read() if self._log else None, self._dcgm
        )

    def _on_log_entry(self, entry: LogEntry) -> None:
        if matters(entry, health.rules(self._conf)):
            self._wake()

    def _scrape_for_ever(self) -> None:
        while True:
            try:
                reading = survey.scrape_dcgm(self._conf, self._root)
            except Exception:
                LOG.exception("Scraping dcgm-exporter failed unexpectedly")
            else:
                self._metrics.count_source("dcgm", reading.problem is None)
                self._scrapes = [reading]
                self._wake()
            self._scrape_asked.wait(self._conf.health.dcgm_interval)
