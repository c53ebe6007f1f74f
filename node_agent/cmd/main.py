"""Runs one command, and turns its errors into a message and an exit status."""

import contextlib
import errno
import logging
import os
import signal
import sys
from collections.abc import Sequence

from node_agent.agent.feature import Feature
from node_agent.cmd import parser
from node_agent.cmd.invocation import Invocation
from node_agent.conf import log_filter
from node_agent.model.errors import AgentError


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{record.levelname.lower()}: {super().format(record)}"


def main(features: Sequence[Feature], argv: Sequence[str]) -> int:
    arguments = parser.parse(features, argv)
    _set_up_logging(bool(arguments.debug))
    try:
        with contextlib.closing(Invocation(arguments, features)) as invocation:
            status: int = arguments.run(invocation)
        sys.stdout.flush()
    except AgentError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (OSError, ImportError) as error:
        if os.strerror(errno.EMFILE) not in str(error):
            raise
        remedy = "Raise the limit with `ulimit -n 1024`, and run the command again."
        print(f"error: The command cannot open any more files. {remedy}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _set_up_logging(debug: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PlainFormatter())
    if not debug:  # The libraries' warnings say again what the agent's error will.
        handler.addFilter(logging.Filter("node_agent"))
    logging.basicConfig(level=logging.DEBUG if debug else logging.WARNING, handlers=[handler])
    log_filter.install()
    logging.captureWarnings(True)
