"""The `extender` command."""

import gc
import logging
import signal
import sys

from node_agent.agent.feature import CommandLine
from node_agent.cmd.invocation import Invocation
from node_agent.conf.api import host_and_port
from node_agent.features.kubelet.settings import ExtenderOptions
from node_agent.model.errors import BadInput
from node_agent.serve import signals

LOG = logging.getLogger(__name__)


def add_commands(commands: CommandLine) -> None:
    command = commands.add("extender", "run the scheduler extender", extender)
    command.add_argument("--listen", metavar="HOST:PORT", help="override [extender] listen")


def extender(call: Invocation) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from node_agent.features.kubelet.extender import start

    address = call.arguments.listen or call.settings.of(ExtenderOptions).listen
    try:
        host_and_port(address)
    except ValueError as error:
        raise BadInput("BadAddress", f"--listen {error}", "") from None
    start(call.settings, address)
    logging.getLogger("node_agent").setLevel(logging.DEBUG if call.settings.debug else logging.INFO)
    LOG.info("The extender listens on %s", address)
    gc.enable()  # The garbage collector is off while a command starts.
    signals.wait_for_ever()
