"""`reslice`'s plans, against brute force and case by case."""

import itertools
import json
import random
import time
from collections import Counter

import pytest

from lab import fleets
from lab.fleets import sliced_host
from node_agent.features.fleet import reader, reslice, solver
from node_agent.features.fleet.policy.reslice.wishes import Wish
from node_agent.model.order import Order
from node_agent.policy import orders

SMALL, LARGE, WHOLE = "L40S-12Q", "L40S-24Q", "L40S"
SIZES = {SMALL: 4, LARGE: 2, WHOLE: 1}
ANNOTATION = "node-agent.c5c3.io/shapes"


def score(hosts, changes, wanted):
    """Return what is lacking in quarters of a card, the cards and the hosts, or None if unfair."""
    before, lost, gained = Counter(), Counter(), Counter()
    for place, (kind, used) in hosts.items():
        before[kind] += SIZES[kind] - used
        if place in changes:
            if used or kind not in wanted:
                return None
            lost[kind] += SIZES[kind]
            gained[changes[place]] += SIZES[changes[place]]
    if any(count and before[kind] - count < wanted[kind] for kind, count in lost.items()):
        return None
    after = {kind: before[kind] - lost[kind] + gained[kind] for kind in wanted}
    lacking = sum(max(0, wanted[kind] - after[kind]) * 4 // SIZES[kind] for kind in wanted)
    return lacking, len(changes), len({host for host, _ in changes})


def test_a_plan_is_as_good_as_brute_force_finds():
    outcomes = Counter()
    for seed in range(250):
        chance = random.Random(seed)
        cards = {}
        for host in range(chance.randint(2, 4)):
            for index in range(chance.randint(1, 3)):
                kind = chance.choice(list(SIZES))
                cards[f"h{host}", index] = kind, chance.choice((0, 0, 1, SIZES[kind]))
        wanted = {
            kind: chance.choice((0, 0, 1, 3, 6))
            for kind in chance.sample(list(SIZES), 2 + seed % 2)
        }
        idle = [place for place, (_, used) in cards.items() if not used][:6]
        cards = {p: (kind, used if p in idle else used or 1) for p, (kind, used) in cards.items()}
        choices = itertools.product([None, *wanted], repeat=len(idle))
        plans = ({p: to for p, to in zip(idle, choice, strict=True) if to} for choice in choices)
        best = min(filter(None, (score(cards, changes, wanted) for changes in plans)))

        names = sorted({host for host, _ in cards})
        hosts = [sliced_host(n, [c for (host, _), c in cards.items() if host == n]) for n in names]
        question = reslice.Question([*itertools.starmap(Wish, wanted.items())], 0)
        plan = reslice.plan(reader.parse(hosts, with_shapes=True), question, solver.solve_here)
        found = {
            (c.host, int(c.card.split()[1])): c.to.replace("passthrough", WHOLE) for c in plan.cards
        }
        assert (score(cards, found, wanted), plan.feasible) == (best, best[0] == 0), seed
        outcomes[bool(best[0]), best[1] > best[2]] += 1
    assert len(outcomes) == 4


@pytest.fixture
def ask(cli, tmp_path):
    def run(hosts, arguments, status=0):
        (tmp_path / "fleet.json").write_text(json.dumps(hosts))
        command = ("reslice", "--fleet", tmp_path / "fleet.json", *arguments.split())
        done = cli(*command, "--format", "json")
        assert done.status == status, done.err
        run.table, run.err = cli(*command).out, done.err
        return json.loads(done.out) if done.out else None

    return run


def places(plan):
    return [card["card"] for card in plan["cards"]]


def card_of(host, index=0):
    gpu = host["status"]["gpu"]
    return gpu["mobility"]["cards"][index], gpu["reshapable"]["cards"][index]


WISH = f"--free {SMALL}=4 --free {LARGE}=0"


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda host: card_of(host)[0].update(fenced=True, fencedBy=["fault"]), None),
        (lambda host: card_of(host)[0].update(unhealthy=True), None),
        (lambda host: card_of(host)[1].update(canShare=False), None),
        (lambda host: host["spec"].update(maintenance="manual"), None),
        (lambda host: card_of(host)[1].update(changedAt=int(time.time()) - 60), "resting"),
        (lambda host: host["status"]["gpu"].pop("reshapable"), "cannot restart Nova"),
        (lambda host: host["metadata"].update(annotations={ANNOTATION: "{"}), "malformed"),
    ],
)
def test_a_card_that_may_not_be_taken(ask, spoil, why):
    hosts = [sliced_host("a", [(LARGE, 0)]), sliced_host("full", [(SMALL, 4)])]
    spoil(hosts[0])
    plan = ask(hosts, WISH, status=1)
    assert (places(plan), len(plan["leftOut"]), (why or "") in ask.table) == ([], bool(why), True)


def test_the_table_and_the_filters(ask):
    hosts = [sliced_host(zone, [(LARGE, 0), (WHOLE, 0)], zone=zone) for zone in "ab"]
    plan = ask(hosts, f"{WISH} --zone b")
    assert places(plan) == places(ask(hosts, f"{WISH} --host b --model L40S")) == ["b 0"]
    assert [(each["before"], each["after"]) for each in plan["types"]] == [(0, 4), (2, 0)]
    assert (plan["feasible"], [*plan["before"].values()], [*plan["after"].values()]) == (
        True,
        [0, 2],
        [4, 0],
    )
    assert [(card["from"], card["to"]) for card in plan["cards"]] == [(LARGE, SMALL)]
    assert "This would change 1 card on 1 host" in ask.table
    assert "No flavor or alias is known for L40S-12Q" in ask.err
    alias = {"name": "small", "resourceClass": "CUSTOM_VGPU_NVIDIA_1153"}
    hosts[0]["status"]["gpu"]["mobility"]["aliases"] = [alias]
    assert ask(hosts, WISH)["warnings"] == []


def test_what_is_under_way_counts_and_is_no_surplus(ask):
    hosts = [sliced_host("a", [(LARGE, 0), (LARGE, 0), (SMALL, 0)])]
    wish = f"--free {SMALL}=8 --free {LARGE}=0"
    hosts[0]["metadata"]["annotations"] = {
        ANNOTATION: orders.write([Order("a 0", SMALL, "x", time.time())])
    }
    plan = ask(hosts, wish)
    assert (places(plan), plan["types"][0]["underWay"]) == ([], 4)
    assert places(ask(hosts, f"--free {SMALL}=4 --free {WHOLE}=1", status=1)) == []
    assert places(ask(hosts, "--undo")) == ["a 0"]

    # Its host has declined the order, and the card is on sale as before.
    card_of(hosts[0])[1]["answered"] = orders.read(hosts[0]["metadata"]["annotations"][ANNOTATION])[
        0
    ].time
    assert len(places(ask(hosts, wish))) == 1


def test_it_keeps_what_a_drain_needs(ask):
    hosts = [
        sliced_host("a", [(LARGE, 0)]),
        sliced_host("leaving", [(LARGE, 1), (SMALL, 4)], maintenance="auto"),
    ]
    plan = ask(hosts, WISH, status=1)
    assert (places(plan), plan["types"][1]["forDrains"]) == ([], 1)
    assert places(ask([*hosts, sliced_host("b", [(LARGE, 0)])], WISH)) == ["b 0"]


def test_it_restarts_more_hosts_rather_than_break_a_board(ask):
    def of_modules(*cards):
        text = json.dumps(sliced_host(*cards))
        return json.loads(text.replace(fleets.L40S, "10de:2330"))

    board = of_modules("a", [(WHOLE, 0)] * 8)
    broken = [of_modules(name, [(WHOLE, 0), (SMALL, 4)]) for name in "bc"]
    assert places(ask([board, *broken], f"--free {SMALL}=8 --free {WHOLE}=0")) == ["b 0", "c 0"]
    assert len(places(ask([board, *broken], f"--free {SMALL}=12 --free {WHOLE}=0"))) == 3


def test_without_idle_cards_it_names_the_fewest_migrations(ask):
    hosts = [sliced_host(name, [(SMALL, used)]) for name, used in (("a", 3), ("b", 1), ("c", 2))]
    plan = ask(hosts, f"--free {SMALL}=0 --free {LARGE}=2", status=1)
    assert [(move["host"], move["strategy"]) for move in plan["moves"]] == [("b", "live")]
    assert "1 migration would empty 1 more card" in ask.table
    assert ask(hosts, f"--free {SMALL}=3 --free {LARGE}=2", status=1)["moves"] == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--free L40S-12=4", "nearest names are L40S-12Q"),
        ("--free L40S-12Q=4 --free 12q=1", "overlap"),
        ("--free L40S-12Q", "TYPE=N"),
        ("--free L40S-12Q=-1", "TYPE=N"),
        ("--free L40S-12Q=4 --apply", "layout order"),
    ],
)
def test_bad_input(ask, arguments, said):
    ask([sliced_host("a", [(LARGE, 0)])], arguments, status=2)
    assert said in ask.err
