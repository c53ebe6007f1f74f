"""Reads the servers once, for an operation. A client that is switched off is not imported."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from oslo_config import cfg

from node_agent.conf import loader
from node_agent.features.lifecycle.policy import access
from node_agent.model.errors import Refused
from node_agent.model.hypervisor import Hypervisor
from node_agent.model.lifecycle import TreeFacts
from node_agent.model.snapshot import Snapshot
from node_agent.state.store import Store

if TYPE_CHECKING:
    from node_agent.clients.hypervisors import HypervisorClient
    from node_agent.clients.placement import PlacementClient


@contextlib.contextmanager
def hypervisors(conf: cfg.ConfigOpts, name: str | None = None) -> Iterator["HypervisorClient"]:
    from node_agent.clients.hypervisors import HypervisorClient
    from node_agent.clients.kubernetes import KubernetesApi

    with contextlib.closing(KubernetesApi(conf)) as api:
        yield HypervisorClient(api, name or conf.host, conf.kubernetes.api_group)


def read_hypervisor(conf: cfg.ConfigOpts, missing_ok: bool = False) -> Hypervisor | None:
    if not conf.kubernetes.enabled:
        return None
    try:
        with hypervisors(conf) as client:
            return client.get()
    except Refused as error:
        if missing_ok and error.reason in ("HypervisorMissing", "CRDMissing"):
            return None
        raise


def placement_client(conf: cfg.ConfigOpts) -> "PlacementClient":
    loader.add_placement_client(conf)
    from node_agent.clients.placement import PlacementClient
    from node_agent.clients.placement_session import PlacementSession

    return PlacementClient(PlacementSession(conf))


def read_tree(
    conf: cfg.ConfigOpts, snapshot: Snapshot, store: Store, current: Hypervisor | None
) -> TreeFacts | None:
    if not conf.placement.enabled:
        return None
    from node_agent.publish.placement.root import RootFinder

    client = placement_client(conf)
    finder = RootFinder(client, conf.placement.root_provider or conf.host)
    uuid = (current.provider_uuid if current else None) or conf.placement.root_uuid
    root = finder.find(uuid, snapshot.host, store.read().trees)
    if root is None:
        return TreeFacts(finder.name)
    children = tuple(client.fill(each) for each in client.tree(root.uuid) if each.parent_uuid)
    of_gpus = (each for each in children if access.card_of(snapshot, root, each))
    allocations = {each.uuid: client.allocations(each) for each in of_gpus}
    return TreeFacts(finder.name, client.fill(root), children, allocations)
