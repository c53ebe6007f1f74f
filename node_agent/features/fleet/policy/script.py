"""Writes a plan as a shell script of `openstack` commands, which stops at the first failure."""

import shlex
from collections.abc import Collection, Iterator, Sequence

from node_agent.features.fleet.model import Blocked, Drain, InstanceMove, WaveMove
from node_agent.features.fleet.policy import report
from node_agent.model.text import counted, listed, one_line

_START = ("#!/bin/sh", "set -e")
# From this microversion on, a cold migration can name its destination.
_OPENSTACK = ("openstack", "--os-compute-api-version", "2.56")


def of_drain(drain: Drain) -> str:
    """A drain that cannot be finished is not begun."""
    lines = [*_START, _comment(report.verdict(drain).message)]
    if drain.evictable:
        lines += _draining(drain.hosts, drain.moves, ())
    else:
        lines.append("exit 1")
    return "\n".join(lines) + "\n"


def of_rollout(
    waves: Sequence[Sequence[str]],
    moves: Sequence[WaveMove],
    blocked: Sequence[Blocked],
    out_of_service: Collection[str],
) -> str:
    """The hosts that are `out_of_service` already stay as they are."""
    lines = [*_START, *(_comment(f"{each.host} is blocked. {each.message}") for each in blocked)]
    by_wave: dict[int, list[WaveMove]] = {}
    for move in moves:
        by_wave.setdefault(move.wave, []).append(move)
    for number, hosts in enumerate(waves, 1):
        lines += ("", _comment(f"Wave {number} has {counted(len(hosts), 'host')}."))
        lines += _draining(hosts, by_wave.get(number, ()), out_of_service)
        prompt = f"Upgrade {listed(hosts, len(hosts))}, and then press Enter."
        lines += (shlex.join(("printf", "%s\\n", prompt)), "read -r _")
        lines += (_set_service(host, "--enable") for host in hosts if host not in out_of_service)
    return "\n".join(lines) + "\n"


def _draining(
    hosts: Sequence[str],
    moves: Sequence[InstanceMove | WaveMove],
    out_of_service: Collection[str],
) -> Iterator[str]:
    for host in hosts:
        if host not in out_of_service:
            yield _set_service(host, "--disable", "--disable-reason=It is being drained.")
    for move in moves:
        way = ("--live-migration",) if move.strategy == "live" else ()
        yield _command(
            "server", "migrate", *way, f"--host={move.destination}", "--wait", "--", move.id
        )
        if not way:
            yield _command("server", "migration", "confirm", "--", move.id)
    # The client also reports success for a migration that Nova has rolled back.
    for host in hosts:
        servers = ("server", "list", "--all-projects", f"--host={host}", "-f", "value", "-c", "ID")
        complaint = shlex.join(("printf", "%s\\n", f"{host} still has servers."))
        yield f"left=$({_command(*servers)})"
        yield f'[ -z "$left" ] || {{ {complaint} >&2; exit 1; }}'


def _set_service(host: str, *options: str) -> str:
    return _command("compute", "service", "set", *options, "--", host, "nova-compute")


def _command(*words: str) -> str:
    return shlex.join((*_OPENSTACK, *words))


def _comment(text: str) -> str:
    return f"# {one_line(text, 2000)}"
