"""Threads take turns at parsing large answers."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from node_agent.clients import large_answers
from node_agent.clients.failures import parse_reply

LARGE = b'{"text": "' + b"x" * (2 << 20) + b'"}'


def test_only_another_threads_large_answer_waits(monkeypatch):
    parse_reply(LARGE, AssertionError)
    pauses, now = [], time.monotonic()
    clock = SimpleNamespace(monotonic=lambda: now, sleep=pauses.append)
    monkeypatch.setattr(large_answers, "time", clock)

    parse_reply(LARGE, AssertionError)  # The next page of a list.
    with ThreadPoolExecutor(1) as other:
        assert other.submit(parse_reply, b'{"a": 1}', AssertionError).result() == {"a": 1}
        assert pauses == []
        assert len(other.submit(parse_reply, LARGE, AssertionError).result()["text"]) == 2 << 20
    assert len(pauses) == 1
    assert pauses[0] > 0
