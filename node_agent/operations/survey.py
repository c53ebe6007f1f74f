"""Looks at the host, and works out what should be published for it."""

import os
import time
from dataclasses import replace

from oslo_config import cfg

from node_agent.conf import discovery, nova
from node_agent.host import mdevctl
from node_agent.host.functions import read_functions
from node_agent.host.libvirt import source, watcher
from node_agent.host.nova.source import NovaSource
from node_agent.host.scan import scan
from node_agent.host.sysroot import Sysroot, open_sysroot, origin_of
from node_agent.model.errors import AgentError
from node_agent.model.host import Host
from node_agent.model.intent import Intent
from node_agent.model.pci import PciId
from node_agent.model.virt import LibvirtReading, backend_of_uri
from node_agent.policy import memory
from node_agent.policy.classify import GpuRules
from node_agent.policy.doctor.audit import audit_host
from node_agent.policy.doctor.subject import Subject
from node_agent.policy.intent import intend
from node_agent.state.record import State
from node_agent.state.store import DiskStore, MemoryStore, Store


def gpu_rules(conf: cfg.ConfigOpts) -> GpuRules:
    return GpuRules(
        include=frozenset(map(PciId.parse, conf.discovery.include)),
        exclude=frozenset(map(PciId.parse, conf.discovery.exclude)),
    )


def libvirt_uris(conf: cfg.ConfigOpts) -> tuple[str, ...]:
    if conf.libvirt.uri:
        return (conf.libvirt.uri,)
    # This machine's guests have nothing to do with another machine's recording.
    return () if conf.discovery.sysroot else source.SYSTEM_URIS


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


def read_host(conf: cfg.ConfigOpts, root: Sysroot) -> Host:
    rules, uris = gpu_rules(conf), libvirt_uris(conf)
    hardware = scan(root, rules)
    reading = watcher.read_once(uris, rules, conf.libvirt.timeout) if uris else LibvirtReading()
    return Host(hardware, reading)


def read_all(conf: cfg.ConfigOpts) -> Host:
    root = open_sysroot(conf.discovery.sysroot)
    return Surroundings(conf, root).around(read_host(conf, root))


def open_store(conf: cfg.ConfigOpts, dry_run: bool) -> Store:
    store = DiskStore(conf.state_path, origin_of(conf.discovery.sysroot))
    return store.copy_for_dry_run() if dry_run else store


def look_only(conf: cfg.ConfigOpts) -> tuple[Intent, Store]:
    """For a command that writes nothing, and that works without the right to read the state."""
    host = read_all(conf)
    try:
        store = open_store(conf, dry_run=True)
    except AgentError:
        store = MemoryStore(State(origin_of(conf.discovery.sysroot)))
    return decide(conf, host, store), store


def subject(conf: cfg.ConfigOpts, intent: Intent) -> Subject:
    return Subject(intent, conf.placement.owner == "agent", conf.nova.other_aliases)


def decide(conf: cfg.ConfigOpts, host: Host, store: Store) -> Intent:
    """Also remembers the GPUs. If that cannot be saved, the truth is published all the same."""
    warnings: tuple[str, ...] = ()
    state = store.read()
    now = time.time()
    current = _remembering(state, conf, host, now)
    if current != state:
        try:
            with store.update() as stored:
                current = _remembering(stored, conf, host, now)
                stored.gpus, stored.backend = current.gpus, current.backend
        except AgentError as error:
            warnings = (str(error),)
    warnings += store.warnings()
    intent = intend(host, current.gpus, current.backend, conf.placement.mdev_types, warnings)
    return replace(intent, findings=audit_host(subject(conf, intent)))


def _remembering(state: State, conf: cfg.ConfigOpts, host: Host, now: float) -> State:
    view = host.libvirt.view
    gpus = memory.remember(
        state.gpus,
        host.hardware,
        model_traits=discovery.model_traits(conf),
        vgpu_grace=conf.discovery.vgpu_grace,
        now=now,
    )
    backend = view.backend if view else backend_of_uri(conf.libvirt.uri) or state.backend
    return replace(state, gpus=gpus, backend=backend)
