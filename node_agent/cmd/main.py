"""The entry point of `node-agent`."""

import gc
import importlib
import logging
import os
import signal
import sys

from node_agent.cmd import parser
from node_agent.model.errors import AgentError


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{record.levelname.lower()}: {super().format(record)}"


def script() -> int:
    # A command is mostly imports. Collecting among them, and again at exit, adds a quarter.
    gc.disable()
    status = main()
    gc.freeze()
    return status


def main(argv: list[str] | None = None) -> int:
    arguments = parser.parse(argv)
    _set_up_logging(bool(arguments.debug))
    try:
        module, _, function = arguments.handler.rpartition(".")
        status: int = getattr(importlib.import_module(module), function)(arguments)
        sys.stdout.flush()
    except AgentError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _set_up_logging(debug: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PlainFormatter())
    if not debug:  # The libraries' warnings say again what the agent's error will.
        handler.addFilter(logging.Filter("node_agent"))
    logging.basicConfig(level=logging.DEBUG if debug else logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
