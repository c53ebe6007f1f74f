"""The `status` command, which prints the Hypervisor object that this host would publish."""

import contextlib
import time
from dataclasses import replace

from node_agent.agent import inventory
from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine, build_agent
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation
from node_agent.conf.settings import Settings
from node_agent.model.errors import AgentError, Refused
from node_agent.model.finding import ordered
from node_agent.model.hypervisor import (
    AS_OF_ANNOTATION,
    DOCUMENTED_GROUP,
    HYPERVISOR_SYNCED,
    ZONE_LABEL,
    Hypervisor,
)
from node_agent.model.plain_json import Json
from node_agent.model.text import timestamp
from node_agent.publish.publisher import HypervisorFacts


def add_commands(commands: CommandLine) -> None:
    commands.add("status", "print the Hypervisor object that this host would publish", status)


def status(call: Invocation) -> int:
    agent = build_agent(call.settings, call.features, dry_run=True, publishes=False)
    with contextlib.closing(agent):
        document, warnings = _hypervisor(agent)
    output.print_warnings(dict.fromkeys(warnings))
    call.show(document)
    return 0


def _hypervisor(agent: Agent) -> tuple[Json, list[str]]:
    """Make a pass that writes nothing, and return the object as it would be after that."""
    settings = agent.settings
    if agent.store.read().withdrawn:
        cause = "The agent has withdrawn from this host, and so would publish nothing"
        raise Refused("Withdrawn", cause, "Run `node-agent sync` first.")
    began = time.time()
    warnings: list[str] = []
    current = Hypervisor(DOCUMENTED_GROUP, settings.host, "", (), False, {}, frozenset())
    stored: Json = {}
    try:
        if found := _read(settings):
            stored, current = found
            agent.observed.hypervisor.set(HypervisorFacts.of(current))
    except AgentError as error:
        warnings.append(f"What others have written to the Hypervisor is left out. {error}")
    snapshot, changes, _ = agent.reconcile(with_features=True)
    warnings += (*changes.warnings, *(error.message for error in changes.errors))
    if settings.placement_login and settings.placement.builds_tree:
        # A dry run only pretends to build such a tree, so the real one has not been read yet.
        in_tree = inventory.findings_in_placement(agent, snapshot)
        agent.observed.tree_findings.set(ordered(in_tree))
        snapshot = agent.snapshot()
    if snapshot.lifecycle.decommission:
        snapshot = replace(snapshot, root_traits=frozenset())
    contents = agent.status_contents(with_placement=settings.placement_login is not None)
    own = contents.wanted(snapshot, current).status
    others = current.status.get("conditions") or ()
    conditions = [each for each in others if each.get("type") not in contents.own_conditions]
    # Without a cluster, that condition matters only where it says that the status was cut.
    conditions += (
        each
        for each in own["conditions"]
        if stored or (each["type"], each["status"]) != (HYPERVISOR_SYNCED, "True")
    )
    metadata = stored.get("metadata") or {}
    zone = {ZONE_LABEL: settings.nova.zone} if settings.nova.zone else {}
    annotations = dict(metadata.get("annotations") or {})
    for reconciler in agent.reconcilers:
        annotations |= reconciler.annotations()
    return {
        "apiVersion": f"{current.group}/v1",
        "kind": "Hypervisor",
        "metadata": {
            "name": settings.host,
            "labels": zone | (metadata.get("labels") or {}),
            "annotations": annotations | {AS_OF_ANNOTATION: timestamp(began)},
        },
        "spec": stored.get("spec") or {"customTraits": sorted(snapshot.root_traits)},
        "status": {**current.status, **own, "conditions": conditions},
    }, warnings


def _read(settings: Settings) -> tuple[Json, Hypervisor] | None:
    """Return the cluster's object, if the host is in a cluster that has one."""
    if not settings.kubernetes.enabled:
        return None
    from node_agent.clients import hypervisors

    with hypervisors.connected(settings) as client:
        document = client.document()
    if document is None:
        return None
    return document, hypervisors.parse(document["apiVersion"].partition("/")[0], document)
