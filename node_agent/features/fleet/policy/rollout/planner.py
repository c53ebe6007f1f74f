"""Plans a rollout. Guests keep their zone and backend, so each pool is planned alone."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from node_agent.features.fleet.model import SILENT, WHOLE, Blocked, FleetHost, Rollout, WaveMove
from node_agent.features.fleet.policy.program import Solve
from node_agent.features.fleet.policy.rollout import exact, waves
from node_agent.features.fleet.policy.rollout.blocked import Explainer
from node_agent.features.fleet.policy.rollout.pool import Occupancy, Pool
from node_agent.features.fleet.policy.rollout.waves import Order, Sizes
from node_agent.model.text import listed

_MOST_SOLVED_POOLS = 20


@dataclass(frozen=True, slots=True)
class Target:
    """The versions that a rollout is to bring. Several models need several firmware versions."""

    driver: str | None = None
    firmware: Collection[str] = ()
    agent: str | None = None

    def is_reached(self, host: FleetHost) -> bool:
        """Whether the host is known to have them all, or has no use for the driver."""
        cards, checks = host.cards or (), []
        if self.driver:
            checks.append(not has_host_driver(host) or self.has_driver(host))
        if self.firmware:
            wanted = {each.upper() for each in self.firmware}
            checks.append(bool(cards) and all((c.firmware or "").upper() in wanted for c in cards))
        if self.agent:
            checks.append(host.agent_version == self.agent)
        return bool(checks) and all(checks)

    def has_driver(self, host: FleetHost) -> bool:
        return {card.driver for card in host.cards or () if card.driver} == {self.driver}

    def applied_to(self, host: FleetHost) -> FleetHost:
        """Return the host as it comes back from its wave."""
        if not (self.driver and has_host_driver(host)):
            return host
        return replace(host, versions=host.versions._replace(vgpu_manager=self.driver))


def has_host_driver(host: FleetHost) -> bool:
    """Whether a card needs a driver on the host. One that is only passed through does not."""
    if host.cards is None or not host.guests_known:
        return True
    shared = (slots.kind.form != WHOLE for card in host.cards for slots in card.slots)
    return any(shared) or any(card.driver or card.in_plugin for card in host.cards)


def plan(
    names: Collection[str],
    fleet: Iterable[FleetHost],
    solve: Solve | None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Rollout:
    """Order the named hosts. `progress` is told how many of them have been dealt with."""
    pools: dict[object, list[FleetHost]] = {}
    for host in sorted(fleet, key=lambda each: each.name):
        pools.setdefault(host.pool, []).append(host)
    result, solved = Rollout([], [], []), 0
    for hosts in pools.values():
        wanted = [index for index, host in enumerate(hosts) if host.name in names]
        if not wanted:
            continue
        obstacles = {index: found for index in wanted if (found := _obstacle(hosts[index]))}
        result.blocked.extend(obstacles.values())
        pool = _after_other_drains(Pool(hosts), names)
        sizes = Sizes(pool)
        hopeless = {
            index for index in wanted if index not in obstacles and sizes.is_hopeless(index)
        }
        possible = [index for index in wanted if index not in obstacles and index not in hopeless]
        order = waves.order(pool, sizes, possible)
        may_improve = order.stuck or len(order.waves) > sizes.fewest_waves(possible)
        if solve and may_improve and solved < _MOST_SOLVED_POOLS:
            best = exact.order(pool, possible, len(order.waves) + len(order.stuck), solve)
            order, solved = min(order, best or order, key=lambda o: o.cost), solved + bool(best)
        _add_waves(result, pool, order)
        if stuck := sorted((*hopeless, *order.stuck)):
            result.blocked.extend(map(Explainer(pool).explain, stuck))
        progress(sum(map(len, result.waves)) + len(result.blocked), len(names))
    result.blocked.sort(key=lambda each: each.host)
    result.moves.sort(key=lambda each: each.wave)
    return Rollout(list(map(sorted, result.waves)), result.moves, result.blocked)


def split(rollout: Rollout, most: int) -> Rollout:
    """Return the rollout with at most this many hosts in a wave. The same moves still fit."""
    parts = [wave[at : at + most] for wave in rollout.waves for at in range(0, len(wave), most)]
    numbers = {host: number for number, wave in enumerate(parts, 1) for host in wave}
    moves = (replace(each, wave=numbers[each.host]) for each in rollout.moves)
    return Rollout(parts, sorted(moves, key=lambda each: each.wave), rollout.blocked)


def _obstacle(host: FleetHost) -> Blocked | None:
    if host.guests is None:
        return Blocked(
            host.name, "It does not say which guests it has. Check its agent and libvirt."
        )
    if host.unavailable == SILENT:
        return Blocked(host.name, "Its agent is silent, so its guests are unknown. Check the host.")
    if lost := [guest for guest in host.guests if guest.unknown_devices]:
        names = listed(guest.name for guest in lost)
        message = f"No destination can be found for {names}, with an mdev of an unknown type."
        return Blocked(host.name, message, tuple(guest.id for guest in lost))
    return None


def _after_other_drains(pool: Pool, names: Collection[str]) -> Pool:
    """Move the guests of the hosts that are being drained outside this rollout."""
    now = Occupancy(pool, [index for index, host in enumerate(pool.hosts) if host.name in names])
    draining = [i for i, host in enumerate(pool.hosts) if host.draining and host.name not in names]
    for guest in pool.hardest_first(each for host in draining for each in pool.residents[host]):
        now.place(guest)
    for host in draining:
        now.residents[host] = []
    pool.capacities, pool.residents = now.capacities, now.residents
    return pool


def _add_waves(result: Rollout, pool: Pool, order: Order) -> None:
    for number, moves in enumerate(_moves(pool, order)):
        if number == len(result.waves):
            result.waves.append([])
        result.waves[number] += (pool.hosts[host].name for host in order.waves[number].hosts)
        result.moves.extend(moves)


def _moves(pool: Pool, order: Order) -> Iterator[list[WaveMove]]:
    host_of = {guest: host for host, guests in enumerate(pool.residents) for guest in guests}
    for number, wave in enumerate(order.waves, 1):
        yield [
            WaveMove(
                number, pool.guests[g].instance.id, pool.hosts[host_of[g]].name, pool.hosts[to].name
            )
            for g, to in wave.destinations.items()
        ]
        host_of |= wave.destinations
