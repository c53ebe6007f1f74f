"""The [DEFAULT] group."""

import socket

from oslo_config import cfg

from node_agent.conf.group import Group, option


class DefaultOptions(Group, section="DEFAULT"):
    """The host's name, and where its state is kept."""

    host: str = option(
        cfg.StrOpt,
        default=socket.gethostname().lower(),
        sample_default="<this machine's host name>",
        regex=r"^[A-Za-z0-9]([-A-Za-z0-9_.]{0,198}[A-Za-z0-9])?$",
        help="The name of this host's Hypervisor object and, unless [placement] root_provider "
        "is set, of its root provider.",
    )
    state_path: str = option(
        cfg.StrOpt,
        default="/var/lib/node-agent",
        regex=r"^.+$",
        help="The folder where the agent records the GPUs that it has seen and what it has "
        "added elsewhere. Each sysroot needs its own.",
    )
