"""Parses the command line: the common options, and the commands of the core and the features."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from node_agent import __version__
from node_agent.agent.feature import Feature
from node_agent.cmd import capture, discover, doctor, fencing, publish, status, topology
from node_agent.cmd.invocation import Invocation, not_empty

_EPILOG = (
    "Exit status: 0 done; 1 a check failed or an action was refused; 2 bad input or "
    "configuration; 3 a service could not be reached."
)
_DEEPEST = 2


class Commands:
    """The subcommands at one level of the command line. Common options work at every level."""

    def __init__(self, parser: argparse.ArgumentParser, depth: int = 0) -> None:
        self._parsers = parser.add_subparsers(
            metavar="ACTION" if depth else "COMMAND", required=True
        )
        self._depth = depth + 1

    def add(
        self, name: str, summary: str, run: Callable[[Any], int], dry_run: bool = False
    ) -> argparse.ArgumentParser:
        command = self._parser(name, summary)
        command.set_defaults(run=run, dry_run=False, has_csv=False)
        if dry_run:
            command.add_argument(
                "--dry-run", action="store_true", help="say what would be done; change nothing"
            )
        return command

    @property
    def names(self) -> set[str]:
        return set(self._parsers.choices)

    def group(self, name: str, summary: str) -> "Commands":
        return Commands(self._parser(name, summary), self._depth)

    def _parser(self, name: str, summary: str) -> argparse.ArgumentParser:
        command: argparse.ArgumentParser = self._parsers.add_parser(
            name, help=summary, description=summary, epilog=_EPILOG, allow_abbrev=False
        )
        _add_common(command, self._depth)
        return command


def _build(features: Sequence[Feature], argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="node-agent",
        description="Finds this hypervisor's GPUs, and keeps the Kubernetes Hypervisor object "
        "and Placement in sync with them.",
        epilog=_EPILOG,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    _add_common(parser, 0)
    commands = Commands(parser)
    for module in (discover, capture, publish, status, doctor, fencing, topology):
        module.add_commands(commands)
    completing = commands.add("completion", "print a shell's completion script", _completion)
    completing.add_argument("shell", choices=("bash", "zsh", "tcsh"))
    # A feature's commands are imported only if one is named, or if all must be listed.
    named = [each for each in features if set(each.commands).intersection(argv)]
    for feature in named if named or commands.names.intersection(argv) else features:
        feature.add_commands(commands)
    return parser


def _completion(call: Invocation) -> int:
    import shtab

    print(shtab.complete(_build(call.features, ()), call.arguments.shell))
    return 0


def parse(features: Sequence[Feature], argv: Sequence[str]) -> argparse.Namespace:
    parser = _build(features, argv)
    arguments = parser.parse_args(argv)
    given = vars(arguments)
    for name in ("config_file", "config_dir", "format", "sysroot", "debug", "log_file"):
        values = [given.pop(f"{name}_{depth}", None) for depth in range(_DEEPEST + 1)]
        found = [each for each in values if each is not None]
        if name.startswith("config_"):
            given[name] = [path for each in found for path in each]
        else:
            given[name] = found[-1] if found else None
    if arguments.format == "csv" and not arguments.has_csv:
        parser.error("only `report` has --format csv")
    return arguments


def _add_common(parser: argparse.ArgumentParser, depth: int) -> None:
    """Add the common options under per-level names, since argparse overwrites earlier levels."""

    def add(flag: str, **settings: Any) -> None:
        parser.add_argument(flag, dest=f"{flag[2:].replace('-', '_')}_{depth}", **settings)

    repeated = {"action": "append", "type": not_empty}
    add("--config-file", metavar="FILE", help="a configuration file; later ones win", **repeated)
    add("--config-dir", metavar="DIR", help="a folder of *.conf, read after the files", **repeated)
    add(
        "--format",
        choices=("table", "json", "yaml", "csv"),
        help="table (the default) is for people, and only `report` has csv",
    )
    add("--sysroot", metavar="DIR|TARBALL", type=not_empty, help="read this in place of /")
    add("--debug", action="store_true", default=None, help="log more")
    add("--log-file", metavar="FILE", help="the service's log; standard error by default")
