"""The [DEFAULT] group."""

import socket

from node_agent.conf.group import Group, text


class DefaultOptions(Group, section="DEFAULT"):
    """The host's name, and where its state is kept."""

    host: str = text(
        "The name of this host's Hypervisor object and, unless [placement] root_provider "
        "is set, of its root provider.",
        default=socket.gethostname().lower(),
        sample_default="<this machine's host name>",
        regex=r"^[A-Za-z0-9]([-A-Za-z0-9_.]{0,198}[A-Za-z0-9])?$",
    )
    state_path: str = text(
        "The folder where the agent records the GPUs that it has seen and the changes that it has "
        "made. Each sysroot needs its own.",
        default="/var/lib/node-agent",
        regex=r"^.+$",
    )
