"""Which answers make the next routine request wait, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from node_agent.clients import pace


@pytest.fixture
def clock(monkeypatch):
    slept = []
    moved = SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append)
    monkeypatch.setattr(pace, "time", moved)
    return moved


@pytest.mark.parametrize(
    ("answers", "pause"),
    [
        pytest.param([0.9, 0.9], 0, id="quick answers"),
        pytest.param([2.5], 0, id="one that needed a token"),
        pytest.param([2.5, 0.1, 2.5], 0, id="a token now and then"),
        pytest.param([1.1, 1.1], 6, id="two slow answers in a row"),
        pytest.param([1.5] * 5, 30, id="a queue that stays"),
        pytest.param([3.1], 6, id="one that no token explains"),
        pytest.param([5], 7.5, id="a first request that times out"),
        pytest.param([5] * 6, 60, id="many that time out"),
        pytest.param([5, 5, 5, 0.1, 5], 7.5, id="a new queue"),
        pytest.param([5, 0.1], 0, id="the queue has gone"),
    ],
)
def test_the_longest_pause_follows_the_last_answers(monkeypatch, clock, answers, pause):
    monkeypatch.setattr(pace.random, "random", lambda: 1.0)
    paced = pace.Pace(lambda: 300)
    for seconds in answers:
        with paced.request():
            clock.sleep(seconds)
    with paced.giving_way(unless=lambda: False):
        assert clock.monotonic() - sum(answers) == pytest.approx(pause)


@pytest.mark.parametrize(
    ("spread", "drawn", "pause"),
    [
        pytest.param(10, 0.25, 2.5, id="a random part of the spread"),
        pytest.param(600, 0.5, 30, id="a spread longer than the interval"),
        pytest.param(0, 0.9, 0, id="no spread"),
    ],
)
def test_only_the_first_request_waits_for_the_spread(monkeypatch, clock, spread, drawn, pause):
    monkeypatch.setattr(pace.random, "random", lambda: drawn)
    paced = pace.Pace(lambda: 60)
    paced.spread_start(spread)
    for _ in range(2):
        with paced.giving_way(unless=lambda: False), paced.request():
            assert clock.monotonic() == pytest.approx(pause)
