"""Finds what each `--free TYPE=N` means in a fleet."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from node_agent.features.fleet.model import WHOLE, Card, FleetHost, Slots
from node_agent.features.fleet.policy.counts import Selection
from node_agent.model.errors import BadInput
from node_agent.model.order import PASSTHROUGH
from node_agent.model.text import nearest, one_line


class Wish(NamedTuple):
    """How many of a type should be free. The type is as it was typed."""

    type: str
    number: int


class Form(NamedTuple):
    """One way in which a model is sold."""

    model: str
    number: str
    """The vGPU type's id without a vendor's prefix, or PASSTHROUGH."""


@dataclass(frozen=True, slots=True)
class Product:
    """A form that a wish names."""

    wish: int
    """The wish's index."""
    name: str
    per_card: int | None
    card: str
    """The card's vendor:product id."""


def form_of(card: Card, slots: Slots) -> Form:
    is_whole = slots.kind.form == WHOLE and not slots.kind.type
    return Form(card.model, PASSTHROUGH if is_whole else slots.kind.type.removeprefix("nvidia-"))


def resolve(wishes: Sequence[Wish], hosts: Iterable[FleetHost]) -> dict[Form, Product]:
    """Return the forms that the wishes name, or raise for one that names none or another's."""
    names, counts, models = _known(hosts)
    found: dict[Form, Product] = {}
    for index, wish in enumerate(wishes):
        forms = [form for form, name in names.items() if _is_named(wish.type, form, name)]
        whole = (
            name for name, card in models.items() if Selection(models=[wish.type]).has_model(card)
        )
        forms = forms or [Form(model, PASSTHROUGH) for model in whole]
        if not forms:
            known = [*names.values(), *(model.partition(" ")[2] for model in models)]
            remedy = nearest(wish.type, known) or "`node-agent fleet` lists the models and types."
            cause = (
                f"No card of these hosts is known to be a {one_line(wish.type)}, or to carry one"
            )
            raise BadInput("NoSuchType", cause, remedy)
        for form in forms:
            if form in found:
                cause = (
                    f"{one_line(wishes[found[form].wish].type)} and {one_line(wish.type)} overlap"
                )
                raise BadInput("BadArguments", cause, "Name each type once.")
            per_card = 1 if form.number == PASSTHROUGH else counts.get(form)
            name = names.get(form, PASSTHROUGH)
            found[form] = Product(index, name, per_card, models[form.model].id)
    return found


def by_name(products: Mapping[Form, Product]) -> dict[tuple[str, str], Form]:
    """Return each form by its model, and by what an order or a layout may call it."""
    return {
        (form.model, name.casefold()): form
        for form, product in products.items()
        for name in (product.name, form.number, f"nvidia-{form.number}")
    }


def _known(hosts: Iterable[FleetHost]) -> tuple[dict[Form, str], dict[Form, int], dict[str, Card]]:
    """Return each vGPU type's name, how many of it fit on a card, and a card of each model."""
    cards, choices = {}, {}
    for host in hosts:
        cards[id(host.cards)] = host.cards or ()
        if host.shapes:
            choices[id(host.shapes.choices)] = host.shapes.choices
    names: dict[Form, str] = {}
    seen: dict[Form, int] = {}
    models: dict[str, Card] = {}
    for card in {id(card): card for alike in cards.values() for card in alike}.values():
        models[card.model] = card
        for slots in (
            slots for slots in card.slots if slots.kind.form != WHOLE and slots.kind.type
        ):
            form = form_of(card, slots)
            if slots.offer.label or form not in names:
                names[form] = (slots.offer.label or slots.kind.type).rpartition(" ")[2]
            seen[form] = max(seen.get(form, 0), slots.used + slots.free + slots.reserved)
    stated = {}
    for choice in (
        choice for alike in choices.values() for choice in alike if choice.model in models
    ):
        names[Form(choice.model, choice.number)] = choice.name
        if choice.per_card:
            stated[Form(choice.model, choice.number)] = choice.per_card
    return names, {form: count for form, count in seen.items() if count} | stated, models


def _is_named(wanted: str, form: Form, name: str) -> bool:
    names = (name, name.rpartition("-")[2], form.number, f"nvidia-{form.number}")
    short = wanted.rpartition(" ")[2].casefold()
    return short in (each.casefold() for each in names)
