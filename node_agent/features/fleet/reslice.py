"""Plans which cards to reshape, so that as many of each type are free as is wished."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from node_agent.documents import Document
from node_agent.features.fleet import solver
from node_agent.features.fleet.model import FleetHost, InstanceMove
from node_agent.features.fleet.policy import planner
from node_agent.features.fleet.policy.counts import Selection
from node_agent.features.fleet.policy.program import Solve
from node_agent.features.fleet.policy.reslice import choosing, emptying, selling, survey, wishes
from node_agent.features.fleet.policy.reslice.survey import Candidate, Survey
from node_agent.features.fleet.policy.reslice.wishes import Form, Product, Wish
from node_agent.features.fleet.reader import Fleet
from node_agent.model.text import counted
from node_agent.status import CardChange

REST_SECONDS = 3600.0


class TypeOutcome(Document):
    """How many of one type are free: now, by the changes under way, and after the plan."""

    type: str
    wanted: int
    before: int
    under_way: int
    for_drains: int
    after: int


class ReslicePlan(Document):
    """The cards to reshape, and the migrations after which more could be."""

    feasible: bool
    """Whether the idle cards are enough."""
    before: dict[str, int]
    after: dict[str, int]
    types: list[TypeOutcome]
    cards: list[CardChange]
    moves: list[InstanceMove]
    left_out: dict[str, int]
    notes: list[str]
    warnings: list[str]
    applied: bool = False


@dataclass(frozen=True, slots=True)
class Question:
    """The wishes, and where and when they hold."""

    wishes: Sequence[Wish]
    now: float
    hosts: Sequence[str] = ()
    selection: Selection = field(default_factory=Selection)
    rest: float = REST_SECONDS


def scope(fleet: Fleet, names: Sequence[str], selection: Selection) -> list[FleetHost]:
    hosts = fleet.named(names) if names else fleet.hosts.values()
    return list(filter(None, map(selection.of, hosts)))


def plan(
    fleet: Fleet,
    question: Question,
    solve: Solve = solver.solve,
    with_guests: Callable[[Collection[str]], Fleet] | None = None,
    flavors: Callable[[], Sequence[Mapping[str, str]] | None] = lambda: None,
) -> ReslicePlan:
    """`with_guests` reads the fleet again with those hosts' guests, for advice on migrations."""
    hosts = scope(fleet, question.hosts, question.selection)
    products = wishes.resolve(question.wishes, fleet.hosts.values())
    found = _survey(fleet, hosts, products, question, solve)
    wanted = [wish.number for wish in question.wishes]
    certain = [free - kept for free, kept in zip(found.free, found.for_drains, strict=True)]
    # What is only on its way can end a lack, but is no surplus to take from.
    surplus = [max(0, have - number) for have, number in zip(certain, wanted, strict=True)]
    after = [have + coming for have, coming in zip(certain, found.coming, strict=True)]
    chosen = choosing.choose(
        found.idle, _lacking(wanted, after), surplus, found.whole_boards, solve
    )
    for candidate, wish in chosen:
        after[wish] += candidate.kinship.gain[wish]
        for index, lost in enumerate(candidate.kinship.loss):
            after[index] -= lost
            surplus[index] -= lost
    rows = zip(question.wishes, found.free, found.coming, found.for_drains, after, strict=True)
    types = [TypeOutcome(wish.type, wish.number, *counts) for wish, *counts in rows]
    result = ReslicePlan(
        feasible=all(outcome.after >= outcome.wanted for outcome in types),
        before={outcome.type: outcome.before for outcome in types},
        after={outcome.type: outcome.after for outcome in types},
        types=types,
        cards=[_change(candidate, wish, products) for candidate, wish in chosen],
        moves=[],
        left_out=dict(found.left_out),
        notes=list(fleet.notes),
        warnings=[],
    )
    to_empty = emptying.choose(found.held, products, _lacking(wanted, after), surplus)
    if to_empty and with_guests:
        # An idle card that took the guests would no longer be idle.
        taken = {(candidate.host.name, candidate.card.address) for candidate in found.idle}
        again = with_guests({candidate.host.name for candidate in to_empty}).hosts
        to_empty = [candidate for candidate in to_empty if candidate.host.name in again]
        result.moves, emptied = emptying.moves(to_empty, taken, again, solve)
        if emptied:
            migrations = counted(len(result.moves), "migration")
            result.notes.append(f"{migrations} would empty {counted(emptied, 'more card')}.")
    result.warnings = _warnings(result, products, fleet, flavors)
    return result


def undo(fleet: Fleet, names: Sequence[str], selection: Selection) -> ReslicePlan:
    """Plan to take back the orders for the chosen cards."""
    result = ReslicePlan(True, {}, {}, [], [], [], {}, list(fleet.notes), [])
    for host in scope(fleet, names, selection):
        addresses = {card.tag: card.address for card in host.shapes.cards} if host.shapes else {}
        models = {card.address: card.model for card in host.cards or ()}
        if host.shapes and host.shapes.orders is None:
            result.warnings.append(f"The shapes annotation of {host.name} is malformed. Remove it.")
        for order in (host.shapes and host.shapes.orders) or ():
            address = addresses.get(order.card)
            if address in models or not selection.models:
                result.cards.append(
                    CardChange(
                        host.name, address, order.card, models.get(address), order.type, None
                    )
                )
    return result


def _survey(
    fleet: Fleet,
    hosts: Sequence[FleetHost],
    products: Mapping[Form, Product],
    question: Question,
    solve: Solve,
) -> Survey:
    draining = [host for host in fleet.hosts.values() if host.draining and host.guests]
    needs = {}
    if draining:
        needs = survey.needs_of(planner.plan(draining, fleet.hosts.values(), solve), fleet.hosts)
    surveyor = survey.Surveyor(products, len(question.wishes), question.now, question.rest)
    return surveyor.survey(hosts, needs)


def _lacking(wanted: Sequence[int], free: Sequence[int]) -> list[int]:
    return [max(0, number - have) for number, have in zip(wanted, free, strict=True)]


def _change(candidate: Candidate, wish: int, products: Mapping[Form, Product]) -> CardChange:
    card = candidate.card
    named = (p for form, p in products.items() if form.model == card.model and p.wish == wish)
    product = max(named, key=lambda product: product.per_card or 0)
    was = ", ".join(products[wishes.form_of(card, slots)].name for slots in card.slots)
    host = candidate.host.name
    return CardChange(host, card.address, candidate.tag, card.model, was, product.name)


def _warnings(
    result: ReslicePlan,
    products: Mapping[Form, Product],
    fleet: Fleet,
    flavors: Callable[[], Sequence[Mapping[str, str]] | None],
) -> list[str]:
    warnings = [
        f"It is unknown how many {product.name} fit on a {form.model}. Lay one card out so first."
        for form, product in products.items()
        if product.per_card is None
    ]
    ordered = {(change.model, change.to) for change in result.cards}
    made = {form: p for form, p in products.items() if (form.model, p.name) in ordered}
    if made:
        for form in selling.unsold(made, fleet.hosts.values(), flavors()):
            warnings.append(
                f"No flavor or alias is known for {made[form].name} on the {form.model}. See "
                "`node-agent generate flavors --all` and `generate aliases`."
            )
    return warnings
