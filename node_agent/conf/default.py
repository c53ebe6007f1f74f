"""The [DEFAULT] group."""

import socket

from oslo_config import cfg

GROUP = "DEFAULT"
OPTIONS = [
    cfg.StrOpt(
        "host",
        default=socket.gethostname().lower(),
        sample_default="<this machine's host name>",
        regex=r"^[A-Za-z0-9]([-A-Za-z0-9_.]{0,198}[A-Za-z0-9])?$",
        help="The name of this host's Hypervisor object and, unless [placement] root_provider "
        "is set, of its root provider.",
    ),
    cfg.StrOpt(
        "state_path",
        default="/var/lib/node-agent",
        regex=r"^.+$",
        help="The folder where the agent records the GPUs that it has seen and what it has "
        "added elsewhere. Each sysroot needs its own.",
    ),
]
