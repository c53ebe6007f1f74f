"""Starts many simulated agents, and counts what they ask of the servers."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lab import paths
from lab.waiting import until

_HOSTS_A_PROCESS = 50


@dataclass(frozen=True)
class Load:
    """The requests in all, and the most in one second, for each server."""

    requests: tuple[int, ...]
    peaks: tuple[int, ...]
    seconds: float

    def describe(self, size: int) -> str:
        each = " + ".join(f"{count / size:.1f}" for count in self.requests)
        return f"{each} a host in {self.seconds:.0f} s, peak {' + '.join(map(str, self.peaks))}/s"


@contextlib.contextmanager
def started(logs: Sequence[Path], configs: list[Path]) -> Iterator[tuple[Load, Callable[[], bool]]]:
    """Yields what the start has cost, and a test of whether every publisher's last pass worked."""
    with contextlib.ExitStack() as stack:
        crowds = [
            stack.enter_context(_crowd(configs[start : start + _HOSTS_A_PROCESS]))
            for start in range(0, len(configs), _HOSTS_A_PROCESS)
        ]

        def answers() -> set[str]:
            return {crowd.stdout.readline().strip() for crowd in crowds if crowd.stdout}

        def settled() -> bool:
            for crowd in crowds:
                print(file=crowd.stdin, flush=True)
            return answers() == {"0"}

        if answers() != {"ready"}:
            raise RuntimeError("the simulated hosts did not start")
        yield watch(logs, _for_a_while(settled)), settled


def _for_a_while(is_true: Callable[[], bool]) -> Callable[[], bool]:
    """An agent checks its first writes a second later, and that request must be counted too."""
    answers: list[bool] = []

    def has_stayed_true() -> bool:
        answers.append(is_true())
        return answers[-3:] == [True] * 3

    return has_stayed_true


@contextlib.contextmanager
def _crowd(configs: list[Path]) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", "lab.bench.crowd", *map(str, configs)]
    with subprocess.Popen(
        command, cwd=paths.PROJECT, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def watch(logs: Sequence[Path], is_over: Callable[[], bool]) -> Load:
    """Counts the agents' requests in the servers' logs, second by second."""
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(each.open("rb")) for each in logs]
        for log in opened:
            log.seek(0, 2)
        began = last = time.monotonic()
        totals, peaks = [0] * len(logs), [0] * len(logs)

        def count() -> bool:
            nonlocal last
            time.sleep(1)
            over, now = is_over(), time.monotonic()
            # A watch is logged when it starts, and again when it ends.
            ended = (b'"ResponseComplete"', b'"verb":"watch"')
            for index, log in enumerate(opened):
                lines = [line for line in log.readlines() if b"node-agent" in line]
                new = sum(not all(mark in line for mark in ended) for line in lines)
                totals[index] += new
                peaks[index] = max(peaks[index], round(new / (now - last)))
            last = now
            return over

        until(count, timeout=1500, pause=0)
    return Load(tuple(totals), tuple(peaks), last - began)
