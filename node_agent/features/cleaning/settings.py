"""The [cleaning] group."""

import shlex

from oslo_config import cfg

from node_agent.conf.group import Group, flag, integer, option, seconds
from node_agent.conf.types import Parsed

FENCE_SOURCE = "reset"
"""The fence source of a card that is being reset, for a cleaning or for a repair."""


class CleaningOptions(Group, section="cleaning"):
    """Whether the service cleans and repairs cards, and the site's own check."""

    enabled: bool = flag(
        "Clean each whole card after its tenant, and reset an idle card whose fault calls for it.",
        default=False,
    )
    command: tuple[str, ...] | None = option(
        cfg.Opt,
        type=Parsed(lambda text: tuple(shlex.split(text))),
        help="The site's own check of a card that has been reset. It is run without a shell, with "
        "the card's PCI address and its provider's UUID as its last arguments, and passes with "
        "status 0.",
        mutable=True,
    )
    timeout: float = seconds(
        "Seconds that one reset may take, and that the command may. The kernel itself gives up "
        "on a card after about 65 s.",
        default=120,
        max=86400,
        mutable=True,
    )
    repair_attempts: int = integer(
        "How often in a day the service tries to repair one card. 0 leaves that to `reset`.",
        default=3,
        min=0,
        max=20,
        mutable=True,
    )
