"""Rollouts, against brute force on small fleets and by replaying their moves on large ones."""

import functools
import itertools
import json
import random
from collections import Counter

import pytest

from lab import fleets
from lab.fleets import busy_host, guest, hypervisor, vgpu_card, whole_card
from node_agent.features.fleet import rollout, solver
from node_agent.features.fleet.policy.rollout import planner


def random_fleet(chance, hosts):
    """Return each host's (cards, vCPUs), and the (cards, vCPUs) of each of its guests."""
    sizes, residents = [], []
    for _ in range(hosts):
        left = size = chance.choice((2, 3, 4)), chance.choice((6, 8, 99))
        residents.append([])
        for _ in range(chance.randint(0, 3)):
            wanted = chance.choice((0, 1, 1, 2, 2, 3)), chance.choice((2, 4))
            if wanted[0] <= left[0] and wanted[1] <= left[1]:
                residents[-1].append(wanted)
                left = left[0] - wanted[0], left[1] - wanted[1]
        sizes.append(size)
    return sizes, residents


def documents(sizes, residents):
    for number, ((cards, vcpus), guests) in enumerate(zip(sizes, residents, strict=True)):
        used = [sum(each[at] for each in guests) for at in (0, 1)]
        yield hypervisor(
            f"h{number}",
            [whole_card(int(each >= used[0])) for each in range(cards)],
            [guest(f"{number}-{n}", *["whole"] * c, vcpus=v) for n, (c, v) in enumerate(guests)],
            capacity=(vcpus - used[1], 99999),
        )


def fits(size, guests):
    return all(sum(each[at] for each in guests) <= size[at] for at in (0, 1))


def brute_force(sizes, residents):
    """Return the fewest hosts that stay undrained, and the fewest waves for the others."""
    hosts = range(len(sizes))

    @functools.cache
    def best(waiting, state):
        found = (len(waiting), 0)
        for count in range(1, len(waiting) + 1):
            for wave in itertools.combinations(waiting, count):
                moving = [each for host in wave for each in state[host]]
                rest = tuple(host for host in waiting if host not in wave)
                outcomes = {tuple(() if host in wave else state[host] for host in hosts)}
                for each in moving:
                    outcomes = {
                        (*now[:to], tuple(sorted((*now[to], each))), *now[to + 1 :])
                        for now in outcomes
                        for to in hosts
                        if to not in wave and fits(sizes[to], (*now[to], each))
                    }
                for after in outcomes:
                    stuck, waves = best(rest, after)
                    found = min(found, (stuck, waves + 1))
        return found

    return best(tuple(hosts), tuple(tuple(sorted(each)) for each in residents))


def replay(plan, sizes, residents):
    """Check that each wave empties its hosts, moves nobody else, and overfills no host."""
    on = [
        {f"id-{h}-{n}": each for n, each in enumerate(found)} for h, found in enumerate(residents)
    ]
    for number, wave in enumerate(plan.waves, 1):
        for move in (each for each in plan.moves if each.wave == number):
            assert (move.host in wave, move.destination in wave) == (True, False)
            on[int(move.destination[1:])][move.id] = on[int(move.host[1:])].pop(move.id)
        assert not any(on[int(host[1:])] for host in wave)
        assert all(fits(size, guests.values()) for size, guests in zip(sizes, on, strict=True))
    listed = [*itertools.chain(*plan.waves), *(each.host for each in plan.blocked)]
    assert sorted(listed) == sorted(f"h{number}" for number in range(len(sizes)))


def planned(sizes, residents, solve=None):
    fleet = fleets.parsed(documents(sizes, residents)).hosts
    return planner.plan(fleet, fleet.values(), solve)


@pytest.mark.slow
def test_it_drains_as_many_hosts_in_as_few_waves_as_brute_force():
    seen = Counter()
    for seed in range(150):
        chance = random.Random(seed)
        fleet = random_fleet(chance, chance.randint(2, 5))
        exact, quick = planned(*fleet, solver.solve_here), planned(*fleet)
        replay(exact, *fleet)
        replay(quick, *fleet)
        best = brute_force(*fleet)
        assert (len(exact.blocked), len(exact.waves)) == best, seed
        seen.update(blocked=bool(best[0]), long=best[1] > 2)
        seen.update(quick_is_best=(len(quick.blocked), len(quick.waves)) == best)
    assert (seen["blocked"] > 20, seen["long"] > 20, seen["quick_is_best"] > 120) == (True,) * 3, (
        seen
    )


def test_the_cards_that_it_names_free_a_blocked_host():
    checked = 0
    for seed in range(200):
        sizes, residents = random_fleet(random.Random(seed), 3)
        for blocked in (each for each in planned(sizes, residents).blocked if each.cards):
            if "One more host" not in blocked.message:
                (more,), host = blocked.cards.values(), int(blocked.host[1:])
                others = [each for each in range(3) if each != host]
                grown = (
                    [(c + added.count(n), v) for n, (c, v) in enumerate(sizes)]
                    for added in itertools.combinations_with_replacement(others, more)
                )
                hosts = (fleets.parsed(documents(each, residents)).hosts for each in grown)
                assert any(planner.plan([blocked.host], h.values(), None).waves for h in hosts), (
                    seed
                )
                checked += 1
    assert checked > 50


@pytest.mark.parametrize("seed", range(3))
def test_a_large_fleet_takes_few_waves(seed):
    sizes, residents = random_fleet(random.Random(seed), 300)
    plan = planned(sizes, residents)
    replay(plan, sizes, residents)
    replay(planner.split(plan, 7), sizes, residents)
    cards, used = sum(c for c, _ in sizes), sum(c for each in residents for c, _ in each)
    assert (plan.blocked, len(plan.waves) <= cards // (cards - used) + 2) == ([], True)


def test_a_host_is_freed_by_the_room_that_an_earlier_wave_gathers():
    fleet = [busy_host("large", 2, [2]), busy_host("a", 2, [1]), busy_host("b", 2, [1])]
    plan = rollout.plan(fleets.parsed(fleet))
    assert (plan.blocked, plan.waves[0] != ["large"], len(plan.waves)) == ([], True, 3)


def test_vgpus_are_counted_in_cards_and_a_fenced_card_does_not_come_back():
    def a2(used, free, **fields):
        card = vgpu_card({"a": free}, **fields)
        card["slots"][0]["used"] = used
        return card

    guests = [guest(f"g{n}", "a") for n in range(8)]
    full = hypervisor("full", [a2(4, 0), a2(4, 0)], guests)
    (blocked,) = rollout.plan(fleets.parsed([full, hypervisor("h", [a2(0, 4)])])).blocked
    assert (blocked.host, blocked.cards, len(blocked.guests)) == ("full", {"NVIDIA A2": 1}, 4)
    assert "g4 (1x NVIDIA A2 vGPU of type a" in blocked.message
    broken = hypervisor("broken", [a2(1, 3, fenced=True)], guests[:1])
    other = hypervisor("other", [a2(1, 3)], guests[1:2])
    plan = rollout.plan(fleets.parsed([broken, other]))
    assert (plan.waves, [each.host for each in plan.blocked]) == ([["broken"]], ["other"])


def test_zones_go_side_by_side_and_other_drains_keep_their_room():
    fleet = [busy_host(f"{zone}{n}", 2, [1], zone=zone) for zone in "xy" for n in (0, 1)]
    assert [len(wave) for wave in rollout.plan(fleets.parsed(fleet)).waves] == [2, 2]
    draining = busy_host("x2", 2, [1], zone="x", maintenance="auto")
    plan = rollout.plan(fleets.parsed([*fleet, draining]), ["x0", "y0"])
    assert (plan.waves, [each.host for each in plan.blocked]) == ([["y0"]], ["x0"])


@pytest.fixture
def run(cli, tmp_path):
    def versioned(name, driver, firmware, agent):
        host = busy_host(name, 4, [1])
        host["status"]["gpu"]["agentVersion"] = agent
        for card in host["status"]["gpu"]["mobility"]["cards"]:
            card |= {"driverVersion": driver, "firmwareVersion": firmware}
        return host

    hosts = [versioned("new", "570.1", "92.0A", "2"), versioned("half", "570.1", "92.00", "1")]
    hosts += [versioned("old", "535.2", None, "2"), hypervisor("plain")]
    (tmp_path / "fleet.json").write_text(json.dumps(hosts))
    return lambda *arguments: cli("rollout", "--fleet", tmp_path / "fleet.json", *arguments)


@pytest.mark.parametrize(
    ("arguments", "hosts"),
    [
        ("", "half new old"),
        ("--host old --host plain", "old plain"),
        ("--driver 570.1", "old"),
        ("--firmware 92.0a", "half old"),
        ("--firmware 92.0a --firmware 92.00", "old"),
        ("--agent 2", "half"),
        ("--agent 2 --driver 570.1", "half old"),
    ],
)
def test_the_hosts_that_are_done_are_left_out(run, arguments, hosts):
    done = run(*arguments.split(), "--format", "json")
    assert (done.status, sorted(itertools.chain(*json.loads(done.out)["waves"]))) == (
        0,
        hosts.split(),
    )


def test_the_table_and_bad_input(run):
    assert "3 hosts in 3 waves, 0 blocked" in run("--max-wave", "1").out
    done = run("--host", "olf")
    assert (done.status, "no Hypervisor olf. The nearest names are old" in done.err) == (2, True)
    assert run("--max-wave", "0").status == 2


def test_a_new_driver_spares_passthrough_hosts_and_each_move_says_if_it_is_live(cli, tmp_path):
    def with_vgpus(name, version, *residents, zone="a"):
        card = vgpu_card({"q": 4 - len(residents)}, driverVersion=version)
        card["slots"][0]["used"] = len(residents)
        return hypervisor(name, [card], residents, zone=zone)

    def plan(*arguments):
        (tmp_path / "fleet.json").write_text(json.dumps(hosts))
        done = cli("rollout", "--fleet", tmp_path / "fleet.json", *arguments, "--format", "json")
        return json.loads(done.out)

    hosts = [
        with_vgpus("one", "535", guest("g", "q"), guest("off", "q", running=False)),
        with_vgpus("new", "570"),
        busy_host("whole", 2, [1], zone="b"),
        busy_host("spare", 2, [], zone="b"),
    ]
    found = plan("--driver", "570")
    assert (found["waves"], found["done"]) == ([["one"]], ["new", "spare", "whole"])
    moves = {move["id"]: (move["strategy"], move["running"]) for move in found["moves"]}
    assert moves == {"id-g": ("cold", True), "id-off": ("cold", False)}
    assert (found["inPlace"], "stops and starts 1 running guest." in str(found["notes"])) == (
        ["one"],
        True,
    )

    # The first wave's guest moves between two old hosts, and the second's meet a new one.
    hosts[:2] = with_vgpus("one", "535", guest("g", "q")), with_vgpus("two", "535", guest("h", "q"))
    found = plan("--driver", "570")
    assert [(m["wave"], m["strategy"]) for m in found["moves"]] == [
        (1, "live"),
        (2, "cold"),
        (2, "cold"),
    ]
    assert {move["strategy"] for move in plan("--model", "A2")["moves"]} == {"live"}
    assert sorted(itertools.chain(*plan("--zone", "b")["waves"])) == ["spare", "whole"]
