"""Audits the host with whatever can be reached, and changes nothing."""

import contextlib

from oslo_config import cfg

from node_agent.agent import cloud, survey
from node_agent.agent.builder import subject
from node_agent.model.errors import AgentError
from node_agent.model.finding import Code, Finding, ordered
from node_agent.model.host import Host
from node_agent.model.snapshot import Snapshot
from node_agent.state.store import Store


def doctor(conf: cfg.ConfigOpts, host: Host | None = None) -> tuple[Finding, ...]:
    snapshot, store = survey.look_only(conf, host)
    try:
        in_placement = _audit_placement(conf, snapshot, store)
    except AgentError as error:
        in_placement = _not_checked(str(error), "Then run doctor again.")
    return ordered((*snapshot.findings, *in_placement))


def _audit_placement(conf: cfg.ConfigOpts, snapshot: Snapshot, store: Store) -> tuple[Finding, ...]:
    if not conf.placement.enabled:
        return _not_checked("Placement is switched off.", "Set [placement] enabled = true.")
    if snapshot.lifecycle.decommission:
        return _not_checked(
            "The host is decommissioned.", "Run `node-agent onboard` to use it again."
        )
    client = cloud.placement_client(conf)
    from node_agent.publish.placement.reader import TreeAuditor
    from node_agent.publish.placement.root import RootFinder

    finder = RootFinder(client, conf.placement.root_provider or conf.host)
    trees = store.read().trees
    # The root that the service has found saves asking Kubernetes for its UUID.
    root = finder.remembered(trees) or finder.find(
        _hypervisor_id(conf) or conf.placement.root_uuid, snapshot.host, {}
    )
    listed = client.tree(root.uuid) if root else []
    children = [client.fill(each) for each in listed if each.parent_uuid]
    return TreeAuditor(client).audit(subject(conf, snapshot), finder.name, root, children)


def _hypervisor_id(conf: cfg.ConfigOpts) -> str | None:
    """Without the Hypervisor, the root is still found by its name."""
    with contextlib.suppress(AgentError):
        if current := cloud.read_hypervisor(conf):
            return current.provider_uuid
    return None


def _not_checked(cause: str, remedy: str) -> tuple[Finding, ...]:
    message = f"Providers and allocations were not checked. {cause}"
    return (Finding(Code.PLACEMENT_NOT_CHECKED, None, message, remedy),)
