"""The [topology] group."""

from oslo_config import cfg

from node_agent.conf.group import Group, option


class TopologyOptions(Group, section="topology"):
    """What sysfs cannot tell about the GPUs' links."""

    nvlink_file: str | None = option(
        cfg.StrOpt,
        mutable=True,
        help="Saved output of `nvidia-smi topo -m`, for the NVLinks, which sysfs does not show.",
    )
