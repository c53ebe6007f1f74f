"""The planner, on published objects, against brute force and by example."""

import itertools
import random
from collections import Counter

import pytest

from lab import fleets
from lab.fleets import guest, hypervisor, vgpu_card, whole_card
from node_agent.documents import to_json
from node_agent.features.fleet import preflight, solver
from node_agent.features.fleet.policy import hypervisors, program
from node_agent.features.fleet.policy.capacity import Dimensions
from node_agent.features.fleet.policy.groups import Group
from node_agent.model.plain_json import known

OLD = {"qemu": "8.0.5"}


def plan(names, fleet, solve=solver.solve_here):
    return preflight.plan(names, fleet, solve=solve)


def document(planned):
    return to_json(preflight.document(planned))


def drain(guests, *hosts, **source):
    return document(
        plan(["src"], fleets.parsed([hypervisor("src", guests=guests, **source), *hosts]))
    )


def moves(result):
    return [(each["strategy"], each["destination"]) for each in result["instances"]]


def random_fleet(chance):
    def card():
        if chance.random() < 0.4:
            return whole_card(chance.choice((0, 1, 1, 1)), fenced=chance.random() < 0.1)
        free = {kind: chance.randint(1, 3) for kind in chance.sample("abc", chance.randint(1, 3))}
        groups = chance.choice((["a", "b", "c"], ["ab", "c"]))
        layouts = [{"types": list(kinds), "room": chance.randint(1, 3)} for kinds in groups]
        return vgpu_card(free, layouts=layouts if len(free) > 1 else [])

    hosts = [
        hypervisor(
            f"h{index}",
            [card() for _ in range(chance.randint(1, 3))],
            capacity=chance.choice((None, (chance.randint(2, 9), chance.randint(2, 9)))),
            **chance.choice(({}, OLD)),
        )
        for index in range(chance.randint(1, 4))
    ]
    if len(hosts) < 4 and chance.random() < 0.5:
        hosts.append(hosts[0] | {"metadata": {"name": "twin"}})
    shapes = [
        (
            chance.choice(([], ["whole"], ["whole"] * 2, "a", "a", "b", "c", "ab")),
            chance.randint(1, 4),
            chance.randint(1, 4),
        )
        for _ in range(4)
    ]
    picked = (chance.choice(shapes) for _ in range(chance.randint(1, 6)))
    return [guest(f"g{n}", *d, vcpus=c, memory=m) for n, (d, c, m) in enumerate(picked)], hosts


def holds(host, guests):
    """By trying every device on every card."""
    status = host["status"]
    if "capacity" in status and (
        sum(g["vcpus"] for g in guests) > status["capacity"]["cpu"] - 2
        or sum(g["memoryMiB"] for g in guests) > int(status["capacity"]["memory"][:-2]) - 1024
    ):
        return False
    cards = [card for card in status["gpu"]["mobility"]["cards"] if not card.get("fenced")]
    wanted = [need.get("type") for each in guests for need in each["needs"]]

    def carries(card, kinds):
        free = {slots.get("type"): slots["free"] for slots in card["slots"]}
        fitting = (
            set(kinds) <= set(e["types"]) and len(kinds) <= e["room"]
            for e in card.get("layouts", ())
        )
        within = all(count <= free.get(kind, 0) for kind, count in Counter(kinds).items())
        return within and (not card.get("layouts") or any(fitting))

    options = [[n for n, card in enumerate(cards) if carries(card, [kind])] for kind in wanted]
    return any(
        all(
            carries(c, [k for k, at in zip(wanted, way, strict=True) if at == n])
            for n, c in enumerate(cards)
        )
        for way in itertools.product(*options)
    )


def live_moves(guests, hosts, places, known):
    """None if that is no plan."""
    for index, host in enumerate(hosts):
        there = tuple(n for n, at in enumerate(places) if at == index)
        if (index, there) not in known:
            known[index, there] = holds(host, [guests[n] for n in there])
        if not known[index, there]:
            return None
    current = [h["status"]["gpu"]["libvirt"]["hypervisorVersion"] != OLD["qemu"] for h in hosts]
    return sum(
        current[at] and all(need["form"] == "mdev" for need in each["needs"])
        for each, at in zip(guests, places, strict=True)
    )


def test_it_finds_the_best_plan_whenever_brute_force_does():
    outcomes = Counter()
    for seed in range(300):
        guests, hosts = random_fleet(random.Random(seed))
        known, names = {}, [host["metadata"]["name"] for host in hosts]
        ways = itertools.product(range(len(hosts)), repeat=len(guests))
        scores = [n for way in ways if (n := live_moves(guests, hosts, way, known)) is not None]
        result = drain(guests, *hosts)
        assert (result["evictable"], result["undecided"]) == (bool(scores), False), seed
        places = [names.index(at) if at else None for _, at in moves(result)]
        if scores:
            assert live_moves(guests, hosts, places, known) == max(scores), seed
            assert [strategy for strategy, _ in moves(result)].count("live") == max(scores), seed
        else:
            assert all(each["short"] > 0 for each in result["shortfalls"] or [{"short": 0}]), seed
            for index, host in enumerate(hosts):
                assert holds(host, [g for g, at in zip(guests, places, strict=True) if at == index])
        outcomes[bool(scores)] += 1
    assert min(outcomes.values()) > 100, outcomes


def test_a_plan_that_first_fit_misses():
    guests = [guest(f"g{n}", *["whole"] * size) for n, size in enumerate((3, 3, 2, 2, 2, 2))]
    hosts = [hypervisor(name, [whole_card()] * 7) for name in ("a", "b")]
    assert sorted(at for _, at in moves(drain(guests, *hosts))[:2]) == ["a", "b"]


@pytest.mark.parametrize(
    ("versions", "named"),
    [
        ({"libvirt": "8.5.0"}, "libvirt 8.6.0"),
        ({"qemu": "8.0.99"}, "QEMU 8.1.0"),
        ({"kernel": "5.15.0-91-generic"}, "kernel 5.18"),
        ({"nova": "2023.2"}, "Nova 2024.1"),
        ({"nova": None}, "is unknown"),
    ],
)
def test_each_floor_of_a_live_vgpu_holds_on_both_sides(versions, named):
    floors = {"libvirt": "8.6.0", "qemu": "8.1.0", "kernel": "5.18.0", "nova": "2024.1"}
    cards, guests = [vgpu_card({"a": 1})], [guest("g", "a"), guest("plain")]
    assert moves(drain(guests, hypervisor("h", cards, **floors), **floors)) == [("live", "h")] * 2
    for there, here, host in ((versions, {}, "h"), ({}, versions, "src")):
        result = drain(guests, hypervisor("h", cards, **there), **here)
        # Nova moves no guest live to an older QEMU, even one without a GPU.
        plain = "cold" if "qemu" in there else "live"
        assert moves(result) == [("cold", "h"), (plain, "h")]
        assert named in result["instances"][0]["reasons"][1]
        assert f" {host} " in result["instances"][0]["reasons"][1]


def test_hosts_that_are_no_destination():
    def host(name, zone="z1", spec=None, **status):
        made = hypervisor(name, [whole_card()], zone=zone)
        return made | {"spec": spec or {}, "status": made["status"] | status}

    blind = host("blind")
    del blind["status"]["gpu"]["mobility"]["guests"]
    unfit = [
        host("draining", spec={"maintenance": "auto"}),
        host("down", conditions=[{"type": "Ready", "status": "False"}]),
        *(host("far", "z2"), host("nowhere", None), host("new", gpu=None)),
        host("other", gpu={"libvirt": {"backend": "ch"}}),
        host("garbled", gpu={"mobility": {"cards": [7]}}),
        *(blind, hypervisor("broken", [whole_card(fenced=True)], zone="z1")),
    ]
    result = drain([guest("g", "whole")], *unfit, zone="z1")
    assert (moves(result), sum(result["hostsLeftOut"].values())) == ([("cold", None)], 7)
    assert "blind" in result["notes"][-1]
    assert moves(drain([guest("g", "whole")], *unfit, host("fit"), zone="z1")) == [("cold", "fit")]
    agentless = host("kna", gpu=None, domainCapabilities={"hypervisorType": "kvm"})
    result = drain([guest("g"), guest("off", running=False)], agentless, zone="z1")
    assert moves(result) == [("live", "kna"), ("cold", "kna")]
    assert "vCPUs and memory were not checked on kna" in result["notes"][0]


@pytest.mark.parametrize(
    ("guests", "expected"),
    [
        ([guest(f"g{n}", "whole") for n in range(7)], "A100 40GB: 7 needed and 4 free, so 3 short"),
        ([guest("g", *["whole"] * 3)], "3 or more on one host, and places for 0, so 1 short"),
        ([guest("g", "a", vcpus=5), guest("h", "a", vcpus=5)], "short of 1 place"),
        ([guest("g", vcpus=20)], "vCPUs: 20 needed and 16 free, so 4 short"),
        (
            [guest("g", "a"), guest("h", "b")],
            "NVIDIA A2 cards: 2 needed, since each carries vGPUs of one size, and 1 free",
        ),
    ],
)
def test_it_says_what_is_short(guests, expected):
    layouts = [{"types": [kind], "room": 4} for kind in "ab"]
    cards = [whole_card(), whole_card(), vgpu_card({"a": 4, "b": 4}, layouts=layouts)]
    hosts = [hypervisor(f"h{n}", cards[: 2 + n], capacity=(8, 9999)) for n in (0, 1)]
    assert expected in drain(guests, *hosts)["message"]


def solved_by(solve, guests, *hosts):
    return document(plan(["src"], fleets.parsed([hypervisor("src", guests=guests), *hosts]), solve))


def test_without_an_answer_from_the_solver_it_is_undecided_and_not_impossible():
    guests = [guest(f"g{n}", vcpus=v) for n, v in enumerate((3, 3, 3, 5))]
    hosts = [hypervisor(name, capacity=(7, 9999)) for name in "ab"]
    result = solved_by(lambda _: program.Solution(), guests, *hosts)
    assert (result["evictable"], result["undecided"], result["shortfalls"]) == (False, True, [])
    assert "Undecided" in result["message"]
    result = solved_by(solver.solve, guests, *hosts)
    assert (result["evictable"], result["undecided"]) == (False, False)


def test_without_an_answer_from_the_solver_other_orders_are_tried():
    guests = [guest(f"g{n}", vcpus=v) for n, v in enumerate((3, 3, 2, 2, 2, 2))]
    hosts = [hypervisor(name, capacity=(7, 9999)) for name in "ab"]
    assert solved_by(lambda _: program.Solution(), guests, *hosts)["evictable"]


def test_the_solver_alone_gives_the_planners_verdicts_and_is_seldom_started():
    impossible = started = 0

    def counting(given):
        nonlocal started
        started += 1
        return solver.solve_here(given)

    for seed in range(300):
        guests, hosts = random_fleet(random.Random(seed))
        capacities = fleets.parsed([hypervisor("src", guests=guests), *hosts]).hosts
        dimensions = Dimensions(capacities["src"].guests)
        room = [dimensions.capacity(capacities[h["metadata"]["name"]]) for h in hosts]
        demands = Counter(map(dimensions.demand, capacities["src"].guests))
        groups = [Group(d, n, tuple(range(len(room))), ()) for d, n in demands.items()]
        found = program.assign(groups, room, solver.solve_here)
        evictable = solved_by(counting, guests, *hosts)["evictable"]
        assert (found.is_whole, found.is_proven) == (evictable, True), seed
        impossible += not evictable
    assert 100 < impossible < 200
    assert 0 < started < 60


def test_a_live_vgpu_needs_the_same_vgpu_manager():
    def host(name, version, guests=()):
        return hypervisor(name, [vgpu_card({"a": 1}, **known(driverVersion=version))], guests)

    def move(*hosts):
        source = host("src", "570.133.10", [guest("g", "a")])
        return document(plan(["src"], fleets.parsed([source, *hosts])))["instances"][0]

    older = move(host("old", "535.216.01"))
    assert (older["strategy"], older["destination"]) == ("cold", "old")
    assert "src has 570.133.10 while old has 535.216.01" in older["reasons"][1]
    assert (
        move(host("minor", "570.124.03"))["strategy"] == move(host("h", None))["strategy"] == "cold"
    )
    best = move(host("old", "535.216.01"), host("same", "570.133.10"))
    assert (best["strategy"], best["destination"]) == ("live", "same")


def test_two_drains_never_both_pass_on_the_same_cards():
    passed = Counter()
    for seed in range(150):
        chance = random.Random(seed)
        guests, hosts = random_fleet(chance)
        cut = chance.randint(0, len(guests))
        sources = [
            hypervisor(name, guests=part, maintenance="auto")
            for name, part in (("a", guests[:cut]), ("b", guests[cut:]))
        ]
        fleet = fleets.parsed([*sources, *hosts])
        fits = drain(guests, *hosts)["evictable"]
        together = plan(["a", "b"], fleet)
        assert together.evictable == fits, seed
        assert [each.host for each in together.moves] == ["a"] * cut + ["b"] * (len(guests) - cut)
        each_alone = [plan([name], fleet).evictable for name in "ab"]
        assert all(each_alone) == fits, seed
        passed[sum(each_alone)] += 1
    assert min(passed[number] for number in range(3)) > 10, passed


def test_another_drain_takes_only_the_room_that_it_can_use():
    def beside(*sizes, **options):
        other = fleets.busy_host("other", 8, sizes, maintenance="auto", **options)
        return drain([guest("g", "whole")], other, fleets.busy_host("spare", 2, []))

    assert beside(1)["evictable"]
    assert beside(4)["evictable"]  # That guest has nowhere to go anyway.
    assert beside(2, zone="far")["evictable"]
    refused = beside(2)
    assert (refused["evictable"], refused["shortfalls"][0]["short"]) == (False, 1)
    assert (
        "Room is kept for 1 guest of other hosts that are being drained: other"
        in refused["notes"][0]
    )


def test_a_large_drain_that_is_one_card_short_is_refuted_and_an_exact_one_is_found():
    guests = [guest(f"g{n}", *["whole"] * (1 + n % 2), vcpus=1 + n % 7) for n in range(64)]
    hosts = [hypervisor(f"h{n}", [whole_card()] * 3, capacity=(20 + n, 9999)) for n in range(32)]
    assert drain(guests, *hosts)["evictable"]
    hosts[5] = hypervisor("h5", [whole_card()] * 2)
    assert drain(guests, *hosts)["shortfalls"][0]["short"] == 1


@pytest.mark.parametrize(
    ("text", "value"),
    [("1500m", 1.5), (96, 96), ("2Gi", 2**31), ("1e3", 1000), ("1E", 1e18), ("0.5k", 500)],
)
def test_quantities(text, value):
    assert hypervisors.quantity(text) == pytest.approx(value)


def test_overcommit_counts():
    host = fleets.hypervisor("h", capacity=(1, 9999))
    host["status"]["effectiveCapacity"] = {"cpu": "12"}
    assert drain([guest("g", vcpus=10)], host)["evictable"]


def tight_fleet(seed, least_vcpus, most_vcpus):
    per_card, chance = {"a": 8, "b": 4, "c": 2}, random.Random(seed)
    card = vgpu_card(per_card, layouts=[{"types": [t], "room": n} for t, n in per_card.items()])
    sizes = (chance.choice((2, 4, 8)) for _ in range(24))
    guests = [
        guest(f"g{n}", chance.choice("abc"), vcpus=v, memory=v * 4096) for n, v in enumerate(sizes)
    ]
    capacities = (
        (
            chance.randint(least_vcpus, most_vcpus),
            chance.randint(4 * least_vcpus, 4 * most_vcpus) * 1024,
        )
        for _ in range(9)
    )
    return guests, [hypervisor(f"h{n}", [card], capacity=c) for n, c in enumerate(capacities)]


def test_tight_fleets_of_cards_with_several_types_are_decided():
    for seed in range(20, 30):
        guests, hosts = tight_fleet(seed, 24, 96)
        assert not drain(guests, *hosts)["undecided"], seed


@pytest.mark.parametrize(("seed", "evictable"), [(11, False), (22, True)])
@pytest.mark.slow
def test_the_solver_decides_what_first_fit_leaves_open(seed, evictable):
    guests, hosts = tight_fleet(seed, 10, 28)
    assert solved_by(lambda _: program.Solution(), guests, *hosts)["undecided"]
    result = drain(guests, *hosts)
    assert (result["evictable"], result["undecided"]) == (evictable, False)
    for host in hosts:
        there = (
            g
            for g, (_, at) in zip(guests, moves(result), strict=True)
            if at == host["metadata"]["name"]
        )
        assert holds(host, list(there))


def test_without_a_plan_few_guests_are_left_behind():
    guests = [guest("large", *["whole"] * 4), *(guest(f"g{n}", "whole") for n in range(4))]
    assert drain(guests, hypervisor("h", [whole_card()] * 4))["message"].startswith("1 of 5")


@pytest.mark.parametrize(
    ("one_time_use", "idle", "is_at_risk"), [(True, 2, True), (True, 1, False), (False, 2, False)]
)
def test_a_cold_move_to_one_of_several_one_time_use_cards_is_at_risk(
    one_time_use, idle, is_at_risk
):
    slots = [{"form": "whole", "used": 0, "free": 1, "oneTimeUse": one_time_use}]
    result = drain([guest("a", "whole")], hypervisor("dst", [whole_card(slots=slots)] * idle))
    assert ("in ERROR" in result["instances"][0]["reasons"][-1]) is is_at_risk
