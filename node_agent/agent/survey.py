"""Looks at the host once."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace

from oslo_config import cfg

from node_agent.agent.builder import SnapshotBuilder, gpu_rules
from node_agent.conf import nova
from node_agent.features.fabric.model import Board
from node_agent.features.kubelet import settings, source
from node_agent.host import mdevctl, topo_matrix
from node_agent.host.functions import read_functions
from node_agent.host.kernel_log import KernelLog
from node_agent.host.libvirt import watcher
from node_agent.host.libvirt.source import SYSTEM_URIS
from node_agent.host.nova.source import NovaSource
from node_agent.host.scan import list_functions, read_boot_id, scan
from node_agent.host.sysroot import Sysroot, open_sysroot, origin_of
from node_agent.host.vendor.source import VendorFiles
from node_agent.model.errors import AgentError
from node_agent.model.host import Host
from node_agent.model.signals import DcgmReading, Signals
from node_agent.model.snapshot import Snapshot
from node_agent.model.vendor import VendorReading
from node_agent.model.virt import LibvirtReading
from node_agent.policy import vendors
from node_agent.state.record import State
from node_agent.state.store import DiskStore, MemoryStore, Store


def libvirt_uris(conf: cfg.ConfigOpts) -> tuple[str, ...]:
    if not conf.libvirt.enabled:
        return ()
    if conf.libvirt.uri:
        return (conf.libvirt.uri,)
    # This machine's guests have nothing to do with another machine's recording.
    return () if conf.discovery.sysroot else SYSTEM_URIS


class Surroundings:
    """Adds what an audit needs to the hardware: nova.conf, and what it could match."""

    def __init__(self, conf: cfg.ConfigOpts, root: Sysroot) -> None:
        self._conf = conf
        self._root = root
        self._nova = NovaSource()

    def around(self, host: Host) -> Host:
        reading = self._nova.read(self._nova_paths())
        matchable = reading.config and (reading.config.specs or reading.config.aliases)
        return replace(
            host,
            nova=reading,
            functions=read_functions(self._root) if matchable else (),
            defined_mdevs=mdevctl.read_definitions(self._root),
        )

    def _nova_paths(self) -> list[str]:
        if self._conf.nova.config_files is not None:
            return list(self._conf.nova.config_files)
        # This machine's Nova has nothing to do with another machine's recording.
        return [] if self._conf.discovery.sysroot else [*filter(_may_exist, nova.USUAL_FILES)]


def _may_exist(path: str) -> bool:
    """Behind a folder that may not be read, Nova's file is unknown, not absent."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


class Scanner:
    """Reads the hardware, and the files that say more about it than sysfs does."""

    def __init__(self, conf: cfg.ConfigOpts, root: Sysroot, keeps_copies: bool = False) -> None:
        self._conf = conf
        self._root = root
        folder = conf.vendor_files.directory
        self._vendors = VendorFiles(folder, conf.state_path, keeps_copies) if folder else None

    def scan(self) -> Host:
        vendor = self._vendors.read() if self._vendors else VendorReading()
        rules = replace(gpu_rules(self._conf), described=frozenset(map(str, vendor.addresses)))
        saved = self._conf.topology.nvlink_file
        return Host(
            vendors.enrich(scan(self._root, rules), vendor),
            vendor=vendor,
            saved_links=topo_matrix.read(saved) if saved else None,
            board=self._board() if self._conf.fabric.enabled else None,
        )

    def _board(self) -> Board | None:
        from node_agent.features.fabric.state import FabricFiles

        try:
            return FabricFiles(self._conf.state_path).board()
        except AgentError:  # The fabric's own turn reports it.
            return None


def read_libvirt(conf: cfg.ConfigOpts) -> LibvirtReading:
    uris = libvirt_uris(conf)
    if not uris:
        return LibvirtReading(absent=not conf.libvirt.enabled)
    return watcher.read_once(uris, gpu_rules(conf), conf.libvirt.timeout)


def read_host(conf: cfg.ConfigOpts, root: Sysroot, keeps_copies: bool = False) -> Host:
    host = Scanner(conf, root, keeps_copies).scan()
    with contextlib.closing(KernelLog(root)) as log:
        signals = Signals(
            read_boot_id(root),
            log.read() if conf.health.kernel_log else None,
            scrape_dcgm(conf, root) if conf.health.dcgm_url else None,
        )
    return with_holders(conf, replace(host, signals=signals))


def with_holders(conf: cfg.ConfigOpts, host: Host) -> Host:
    socket = settings.pod_resources_socket(conf)
    reading = source.read(socket, host.pods) if socket else None
    return replace(host, libvirt=read_libvirt(conf), pods=reading)


def scrape_dcgm(conf: cfg.ConfigOpts, root: Sysroot) -> DcgmReading:
    from node_agent.host import dcgm

    options = conf.health
    return dcgm.scrape(options.dcgm_url, options.dcgm_timeout, options.dcgm_max_age, root)


def reader(conf: cfg.ConfigOpts, keeps_copies: bool = False) -> Callable[[], Host]:
    """A wrong sysroot is refused here, before anything else is done."""
    root = open_sysroot(conf.discovery.sysroot)
    list_functions(root)
    return lambda: Surroundings(conf, root).around(read_host(conf, root, keeps_copies))


def open_store(conf: cfg.ConfigOpts, dry_run: bool) -> Store:
    store = DiskStore(conf.state_path, origin_of(conf.discovery.sysroot))
    return store.copy_for_dry_run() if dry_run else store


def look_only(conf: cfg.ConfigOpts, host: Host | None = None) -> tuple[Snapshot, Store]:
    """For a command that writes nothing, and that works without the right to read the state."""
    seen = host or reader(conf)()
    try:
        store = open_store(conf, dry_run=True)
    except AgentError:
        store = MemoryStore(State(origin_of(conf.discovery.sysroot)))
    return SnapshotBuilder(conf, store, only_look=True).decide(lambda: seen), store
