"""The [topology] group."""

from node_agent.conf.group import Group, text


class TopologyOptions(Group, section="topology"):
    """Where to find the links between GPUs that sysfs does not show."""

    nvlink_file: str | None = text(
        "Saved output of `nvidia-smi topo -m`, for the NVLinks, which sysfs does not show.",
        mutable=True,
    )
