"""Tells a card that is gone from one that has moved or was replaced."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from node_agent.model.gpu import Gpu, Nameplate
from node_agent.model.history import Card
from node_agent.model.host import Hardware, Host
from node_agent.model.pci import PciAddress, PciId
from node_agent.policy import memo


def match_cards(known: Sequence[Card], host: Host, recent: float) -> list[Card]:
    """Return a record for each card, at its current address or the one that it is missing from.

    The record of a replaced card is dropped. Without a serial number or a UUID, only a card that
    was still there at the time `recent` can have moved to another slot.
    """
    hardware = host.hardware
    unmatched = {card.address: card for card in known if card.address not in hardware.unidentified}
    matched: dict[PciAddress, Card] = {}
    paths = _expected_paths(known, hardware)
    found_at = {gpu.address: port_path(gpu.upstream) for gpu in hardware.gpus}

    def same_serial(card: Card, gpu: Gpu) -> bool:
        # The GPUs of one board can share a serial number, so their places are tried first.
        old, new = _serials(card, gpu, host.nameplate(gpu.address))
        return old is not None and old == new

    def same_ports(card: Card, gpu: Gpu) -> bool:
        return paths.get(card.address) == found_at[gpu.address]

    def same_address(card: Card, gpu: Gpu) -> bool:
        return card.address == gpu.address

    def recently_seen(card: Card, _: Gpu) -> bool:
        return card.silent_since is None or card.silent_since >= recent

    for tests in (
        *((same_serial, same_ports), (same_serial, same_address), (same_serial,)),
        *((same_ports, same_address), (same_ports,), (same_address,), (recently_seen,)),
    ):
        for gpu in (each for each in hardware.gpus if each.address not in matched):
            nameplate = host.nameplate(gpu.address)
            lacks_serial = not (gpu.vitals.serial or nameplate.uuid)
            if (same_serial in tests and lacks_serial) or (same_ports in tests and not paths):
                continue
            for card in unmatched.values():
                passes = tests[-1](card, gpu) and tests[0](card, gpu)
                if passes and _could_be(card, gpu, nameplate):
                    matched[gpu.address] = unmatched.pop(card.address)
                    break
    return _placed(known, matched, unmatched.values(), hardware)


def _placed(
    known: Sequence[Card],
    matched: Mapping[PciAddress, Card],
    missing: Iterable[Card],
    hardware: Hardware,
) -> list[Card]:
    """Give each record its address. `matched` has the records by their cards' new addresses."""
    taken = {gpu.address for gpu in hardware.gpus}
    left = sorted({card.address for card in matched.values()} - taken)
    cards = [card for card in known if card.address in hardware.unidentified]
    cards += (_as_found(gpu, matched.get(gpu.address)) for gpu in hardware.gpus)
    for card in missing:
        if card.address not in taken:
            cards.append(card)
        elif card.address in matched and left:
            # Buses were renumbered around a dead card. It is missing from the one left over.
            cards.append(replace(card, address=left.pop(0)))
    return sorted(cards, key=lambda card: card.address)


def with_nameplate(card: Card, nameplate: Nameplate, rebooted: bool) -> Card:
    """Without a serial number, the card may have been replaced while the host was down."""
    is_certain = bool(card.serial) or not rebooted
    uuid = nameplate.uuid or (card.uuid if is_certain else None)
    return replace(
        card,
        slot=nameplate.slot,
        uuid=uuid,
        unconfirmed_uuid=None if uuid else card.last_uuid,
        firmware=nameplate.firmware or (card.firmware if is_certain else None),
    )


def type_names(gpus: Iterable[Gpu]) -> dict[PciId, dict[str, str]]:
    """Return, for each model, the names of the vendor VFIO types that any of its cards lists."""
    by_model: dict[PciId, dict[str, str]] = {}
    for gpu in gpus:
        by_model.setdefault(gpu.id, {}).update(_listed_types(gpu))
    return by_model


@memo.per_card
def _listed_types(gpu: Gpu) -> Mapping[str, str]:
    return {str(kind.number): kind.description for kind in gpu.vgpu_types}


def with_type_names(card: Card, shown: Mapping[str, str]) -> Card:
    return replace(card, type_names={**card.type_names, **shown}) if shown else card


def port_path(upstream: Sequence[str]) -> tuple[str, ...]:
    """Return the root bus and each port's device and function, which no renumbering changes."""
    return (*upstream[:1], *(port.rpartition(":")[2] for port in upstream[1:]))


def _expected_paths(known: Sequence[Card], hardware: Hardware) -> dict[PciAddress, tuple[str, ...]]:
    """Return the path at which to look for each card that is behind a port."""
    paths = {card.address: port_path(card.upstream) for card in known if len(card.upstream) > 1}
    buses = {f"pci{each.domain:04x}:{each.bus:02x}" for each in hardware.addresses if paths}
    found = {gpu.upstream[0] for gpu in hardware.gpus if len(gpu.upstream) > 1}
    before = {path[0] for path in paths.values()}
    # Firmware can renumber the root buses too, and then keeps their order.
    if len(before) == len(found) and not all(bus in buses for bus in before - found):
        renamed = dict(zip(sorted(before), sorted(found), strict=True))
        return {address: (renamed[path[0]], *path[1:]) for address, path in paths.items()}
    return paths


def _serials(card: Card, gpu: Gpu, nameplate: Nameplate) -> tuple[str | None, str | None]:
    """Return the record's and the card's serial number or, unless both have one, their UUIDs."""
    if card.serial and gpu.vitals.serial:
        return card.serial, gpu.vitals.serial
    return card.last_uuid, nameplate.uuid


def _could_be(card: Card, gpu: Gpu, nameplate: Nameplate) -> bool:
    pairs = ((card.subsystem, gpu.subsystem), _serials(card, gpu, nameplate))
    return card.id == gpu.id and all(old is None or new in (None, old) for old, new in pairs)


@memo.per_card
def _as_found(gpu: Gpu, earlier: Card | None) -> Card:
    card = earlier or Card(gpu.address, gpu.id, gpu.vendor, gpu.model)
    if card.upstream:
        moved = port_path(card.upstream) != port_path(gpu.upstream)
    else:  # An older state has no ports, and noted the link inside a card that has a switch.
        moved = card.address != gpu.address or gpu.vitals.has_switch
    if moved:  # Another slot has another link, and another port.
        counters = {name: count for name, count in card.counters.items() if "/" not in name}
        card = replace(card, widest_link=None, counters=counters)
    found = replace(
        card,
        address=gpu.address,
        upstream=gpu.upstream,
        vendor=gpu.vendor,
        model=gpu.model,
        subsystem=gpu.subsystem or card.subsystem,
        serial=gpu.vitals.serial or card.serial,
        numa_node=gpu.numa_node,
    )
    return memo.unless_equal(found, earlier)
