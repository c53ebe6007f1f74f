"""Looks at the host, and works out what should be published for it."""

import time
from dataclasses import replace

from oslo_config import cfg

from node_agent.conf import discovery
from node_agent.host.libvirt import source, watcher
from node_agent.host.scan import scan
from node_agent.host.sysroot import Sysroot
from node_agent.model.errors import AgentError
from node_agent.model.host import Host
from node_agent.model.intent import Intent
from node_agent.model.pci import PciId
from node_agent.model.virt import LibvirtReading, backend_of_uri
from node_agent.policy import memory
from node_agent.policy.classify import GpuRules
from node_agent.policy.intent import intend
from node_agent.state.record import State
from node_agent.state.store import Store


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


def read_host(conf: cfg.ConfigOpts, root: Sysroot) -> Host:
    rules, uris = gpu_rules(conf), libvirt_uris(conf)
    hardware = scan(root, rules)
    reading = watcher.read_once(uris, rules, conf.libvirt.timeout) if uris else LibvirtReading()
    return Host(hardware, reading)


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
    return intend(host, current.gpus, current.backend, conf.placement.mdev_types, warnings)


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
