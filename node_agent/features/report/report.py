"""Reads the fleet once, and puts the report together."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from node_agent.features.fleet import reader
from node_agent.features.fleet.model import SILENT, FleetHost
from node_agent.features.fleet.policy import request
from node_agent.features.fleet.policy.request import Flavor
from node_agent.features.generate.policy import flavors as generated
from node_agent.features.generate.policy.fleet_plan import Survey
from node_agent.features.report.documents import FlavorRow, Report
from node_agent.features.report.policy.faults import Faults
from node_agent.features.report.policy.holders import Holders
from node_agent.features.report.policy.selling import NamedRequest, Seller
from node_agent.model.errors import BadInput, Refused
from node_agent.model.pci import PciId
from node_agent.model.plain_json import Json
from node_agent.model.text import listed, one_line, timestamp
from node_agent.objects.source import Objects
from node_agent.policy.published import MALFORMED

Flavors = Sequence[tuple[str, Flavor]]


def build(
    objects: Objects, since: float, flavors: Flavors | None, model_traits: Mapping[PciId, str]
) -> Report:
    """Without Nova's `flavors`, it counts those that `generate flavors --all` would create."""
    holders = Holders()
    faults = Faults(since)
    survey = Survey()

    def count(hypervisor: Json) -> None:
        name = one_line(hypervisor["metadata"]["name"], 253)
        with contextlib.suppress(*MALFORMED):
            holders.add(hypervisor["status"]["gpu"])
        with contextlib.suppress(*MALFORMED):
            faults.add(name, hypervisor["status"]["gpu"])
        if flavors is None:
            survey.add(hypervisor)

    def documents() -> Iterator[Json]:
        for document in objects:
            if document.get("kind") not in ("Lease", "Eviction"):
                count(document)
            yield document

    by_name = reader.parse(documents(), None, objects.is_silent).hosts
    hosts = [by_name[name] for name in sorted(by_name)]
    notes = [*objects.notes, *_of_hosts(hosts, faults)]
    known = _generated(survey, model_traits) if flavors is None else flavors
    requests = _requests(known, hosts, notes)
    seller = Seller(requests, are_all=flavors is not None)
    sales = seller.sell(hosts)
    listed_ones = set(sales.asked_for)
    if flavors is not None:  # One of Nova's that no host can serve is news.
        likely = {index for index, flavor in enumerate(requests) if _may_ask_for_gpu(flavor)}
        listed_ones |= likely - seller.for_other_devices
    shown = sorted(listed_ones)
    if unchecked := [
        requests[i].name for i in shown if sales.free[i] and requests[i].request.unchecked
    ]:
        notes.append(f"Fewer may boot of {listed(unchecked)}. `explain` says what was not checked.")
    return Report(
        timestamp(since),
        [FlavorRow(requests[i].name, sales.free[i], sales.hosts[i]) for i in shown],
        sales.stranded,
        holders.rows(hosts),
        faults.models(hosts),
        faults.repeats(),
        notes,
    )


def _generated(survey: Survey, model_traits: Mapping[PciId, str]) -> Flavors:
    try:
        plan = survey.plan(model_traits, live_migration=None)
    except Refused:  # No host has a GPU.
        return ()
    made = generated.flavors(plan, generated.Options(sizes=None, disk=0, cobaltcore=False))
    # A site chooses their sizes, so a guess at those would give wrong counts.
    return [(each.name, Flavor(each.properties)) for each in made]


def _requests(flavors: Flavors, hosts: Sequence[FleetHost], notes: list[str]) -> list[NamedRequest]:
    """Return what the flavors ask for that ask for devices. One that Nova would refuse is noted."""
    aliases = request.alias_counts(hosts)
    requests = []
    for name, flavor in sorted(flavors, key=lambda pair: pair[0]):
        try:
            asked = request.parse(flavor, aliases)
        except BadInput as error:
            notes.append(f"The flavor {name} is left out. {error}")
        else:
            requests += [NamedRequest(name, asked)] if asked.asks else []
    return requests


def _may_ask_for_gpu(flavor: NamedRequest) -> bool:
    """A flavor for bare metal asks for a resource class too."""
    asks = flavor.request.asks
    return any(a.aliases is not None or "GPU" in a.name or "_PCI_" in a.name for a in asks)


def _of_hosts(hosts: Sequence[FleetHost], faults: Faults) -> Iterator[str]:
    def is_unknown(host: FleetHost) -> bool:
        return host.cards is None or bool(host.cards and not host.guests_known)

    if names := [host.name for host in hosts if is_unknown(host)]:
        yield f"The GPUs or the guests of {listed(names, 10)} are unknown."
    if names := [host.name for host in hosts if host.unavailable == SILENT]:
        yield f"The guests and faults of {listed(names, 10)} are as last heard."
    if names := [h.name for h in hosts if h.cards and h.guests_known and h.free_vcpus is None]:
        yield f"The free vCPUs and memory of {listed(names, 10)} are unknown, and limit no flavor."
    if names := sorted(faults.without_history):
        yield f"The agents of {listed(names, 10)} publish no faults. Upgrade them."
