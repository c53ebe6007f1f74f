"""The [extender] group."""

from oslo_config import cfg

from node_agent.conf.api import Listener

GROUP = "extender"
OPTIONS = [
    cfg.Opt(
        "listen",
        type=Listener(),
        default="127.0.0.1:9416",
        help="HOST:PORT of `node-agent extender`. With the TLS options of [api], it needs a "
        "client certificate.",
    ),
]
