"""Kills a forked `node-agent` just before one of its steps, to show that it can be run again.

A step is whatever changes something outside the process: a state file that is replaced, a write
to the sysroot, a program that is more than a query, or a write to a server.
"""

import itertools
import os
import signal
import sys
from typing import Any

AT_STEP = "LAB_KILL_AT_STEP"
"""The variable of the environment that has the step's number, from 1."""

_QUERIES = ("--query", "-q", "-l", "-s")


def arm() -> None:
    if (last := os.environ.get(AT_STEP)) is None:
        return
    numbers = itertools.count(1)

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if _is_step(event, arguments) and next(numbers) == int(last):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(on_event)


def _is_step(event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "os.rename":
        return str(arguments[1]).endswith(("/state.copy", "/layout.json", "/restart.json", ".conf"))
    if event == "open":
        return "/sys/" in str(arguments[0]) and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if event == "subprocess.Popen":
        words = [str(word) for word in arguments[1]]
        return "-shm" in words or not any(word.startswith(_QUERIES) for word in words)
    if event == "http.client.send":
        return bytes(arguments[1]).startswith((b"PUT ", b"POST ", b"DELETE "))
    return False
