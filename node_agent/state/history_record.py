"""The health history, as the state file holds it."""

from typing import Any

from node_agent.model.gpu import Health
from node_agent.model.history import Card, Fault, History, Hold, Lasts, Request
from node_agent.model.pci import PciAddress, PciId
from node_agent.state.fields import NOTHING, counts, optional, strings, typed


def encode(history: History) -> dict[str, Any]:
    return {
        "cards": [_encode_card(card) for card in history.cards],
        "boot": history.boot,
        "logPosition": history.log_position,
        "vacated": [str(address) for address in sorted(history.vacated)],
    }


def decode(document: Any) -> History:
    return History(
        cards=tuple(map(_decode_card, typed(document["cards"], list))),
        boot=typed(document["boot"], str, NOTHING),
        log_position=typed(document["logPosition"], int),
        vacated=frozenset(map(PciAddress.parse, strings(document["vacated"]))),
    )


def _encode_card(card: Card) -> dict[str, Any]:
    return {
        "address": str(card.address),
        "id": str(card.id),
        "vendor": card.vendor,
        "model": card.model,
        "subsystem": optional(card.subsystem, str),
        "serial": card.serial,
        "numaNode": card.numa_node,
        "driver": card.driver,
        "silentSince": card.silent_since,
        "widestLink": card.widest_link,
        "counters": dict(card.counters),
        "faults": [
            {
                "reason": fault.reason,
                "message": fault.message,
                "health": fault.health.value,
                "lasts": fault.lasts.value,
                "at": fault.at,
            }
            for fault in card.faults
        ],
        "hold": optional(card.hold, _encode_hold),
        "relapses": card.relapses,
        "liftedAt": card.lifted_at,
        "byCommand": optional(card.by_command, _encode_request),
        "byAnnotation": optional(card.by_annotation, _encode_request),
    }


def _decode_card(card: Any) -> Card:
    return Card(
        address=PciAddress.parse(typed(card["address"], str)),
        id=_decode_id(card["id"]),
        vendor=typed(card["vendor"], str),
        model=typed(card["model"], str),
        subsystem=optional(card["subsystem"], _decode_id),
        serial=typed(card["serial"], str, NOTHING),
        numa_node=typed(card["numaNode"], int, NOTHING),
        driver=typed(card["driver"], str, NOTHING),
        silent_since=optional(card["silentSince"], _decode_time),
        widest_link=typed(card["widestLink"], int, NOTHING),
        counters=counts(card["counters"]),
        faults=tuple(
            Fault(
                typed(fault["reason"], str),
                typed(fault["message"], str),
                Health(fault["health"]),
                Lasts(fault["lasts"]),
                _decode_time(fault["at"]),
            )
            for fault in typed(card["faults"], list)
        ),
        hold=optional(card["hold"], _decode_hold),
        relapses=typed(card["relapses"], int),
        lifted_at=optional(card["liftedAt"], _decode_time),
        by_command=optional(card["byCommand"], _decode_request),
        by_annotation=optional(card["byAnnotation"], _decode_request),
    )


def _encode_hold(hold: Hold) -> dict[str, Any]:
    return {
        "reason": hold.reason,
        "since": hold.since,
        "certain": hold.certain,
        "enforced": hold.enforced,
        "recoveredAt": hold.recovered_at,
    }


def _decode_hold(hold: Any) -> Hold:
    return Hold(
        typed(hold["reason"], str),
        _decode_time(hold["since"]),
        typed(hold["certain"], bool),
        typed(hold["enforced"], bool),
        optional(hold["recoveredAt"], _decode_time),
    )


def _encode_request(request: Request) -> dict[str, Any]:
    return {"reason": request.reason, "since": request.since}


def _decode_request(request: Any) -> Request:
    return Request(typed(request["reason"], str), _decode_time(request["since"]))


def _decode_id(text: Any) -> PciId:
    return PciId.parse(typed(text, str))


def _decode_time(seconds: Any) -> float:
    return float(typed(seconds, float, int))
