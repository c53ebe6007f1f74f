"""`extender`."""

import argparse
import gc
import logging
import signal
import sys

from node_agent.cmd import settings
from node_agent.conf import api
from node_agent.features.kubelet import extender as server
from node_agent.model.errors import BadInput
from node_agent.serve import signals

LOG = logging.getLogger(__name__)


def extender(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    conf = settings.load(arguments)
    if arguments.listen:
        try:
            api.host_and_port(arguments.listen)
        except ValueError as error:
            raise BadInput("BadAddress", f"--listen {error}", "") from None
        conf.set_override("listen", arguments.listen, "extender")
    server.start(conf)
    logging.getLogger("node_agent").setLevel(logging.DEBUG if conf.debug else logging.INFO)
    LOG.info("The extender listens on %s", conf.extender.listen)
    gc.enable()  # It is off while a command starts.
    signals.wait_for_ever()
