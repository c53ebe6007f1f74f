"""The [health] group."""

from functools import cached_property

from oslo_config import types

from node_agent.conf.group import Group, flag, integer, items, seconds, text
from node_agent.model.health import HealthRules

_DEFAULTS = HealthRules()
_XID = types.Integer(min=1, max=9999)


class HealthOptions(Group, section="health"):
    """Which signals are read, what counts as a fault, and what a fault leads to."""

    fencing: str = text(
        "What happens to a GPU that has a fault, or on which no guest could start.",
        default="enforce",
        mutable=True,
        choices=[
            ("enforce", "It is taken out of scheduling."),
            ("report", "It is only reported. Manual fences still apply."),
        ],
    )
    grace: float = seconds(
        "Seconds for which a GPU may be absent, as during a reset, before that is a fault.",
        default=_DEFAULTS.grace,
        min=0,
        max=86400,
        mutable=True,
    )
    hold_down: float = seconds(
        "Seconds for which a fenced GPU must stay healthy before it is unfenced. The time doubles "
        "with each relapse, up to a day.",
        default=_DEFAULTS.hold_down,
        min=0,
        max=30 * 86400,
        mutable=True,
    )
    max_fenced: str = text(
        "How many of a host's GPUs unhealthy_xids and vendor files may fence: a number, or a "
        "percentage that is rounded down but is at least one. A GPU that is gone, or that the "
        "kernel or its driver calls broken, is always fenced.",
        default=f"{_DEFAULTS.max_fenced_percent}%",
        regex=r"^([0-9]{1,4}|(100|[0-9]{1,2}) ?%)$",
        mutable=True,
    )
    interval: float = seconds(
        "Seconds between polls of each GPU's config space, link and error counters, for which the "
        "kernel sends no events.",
        default=10,
        max=86400,
        mutable=True,
    )
    kernel_log: bool = flag(
        "Read the kernel log for Xids, PCIe errors and drivers' failures.", default=True
    )
    ignored_xids: tuple[int, ...] = items(
        "Xids to ignore, in addition to those that applications cause.",
        item_type=_XID,
        mutable=True,
    )
    unhealthy_xids: tuple[int, ...] = items(
        "Xids that make a GPU Unhealthy until it is reset, in addition to the hardware Xids.",
        item_type=_XID,
        mutable=True,
    )
    dcgm_url: str | None = text(
        "This host's dcgm-exporter, such as http://127.0.0.1:9400/metrics.",
        regex=r"^(https?://[^/\s]+(/\S*)?)?$",
    )
    dcgm_interval: float = seconds(
        "Seconds between scrapes of dcgm-exporter.", default=30, max=86400, mutable=True
    )
    dcgm_timeout: float = seconds(
        "Timeout of one scrape, in seconds.", default=3, max=600, mutable=True
    )
    dcgm_max_age: float = seconds(
        "Seconds after which a sample that has a timestamp is ignored as stale.",
        default=300,
        max=86400,
        mutable=True,
    )
    max_temperature: int = integer(
        "Degrees Celsius above which a GPU is Degraded.",
        default=_DEFAULTS.max_temperature,
        min=1,
        mutable=True,
    )
    max_single_bit_errors: int = integer(
        "Single-bit ECC errors since the last reset above which a GPU is Degraded.",
        default=_DEFAULTS.max_single_bit_errors,
        min=0,
        mutable=True,
    )
    max_double_bit_errors: int = integer(
        "Double-bit ECC errors since the last reset above which a GPU is Unhealthy.",
        default=_DEFAULTS.max_double_bit_errors,
        min=0,
        mutable=True,
    )
    max_memory_use: int = integer(
        "The memory utilisation, in percent, above which a rule from `generate alerts` fires. It "
        "does not affect a GPU's health.",
        default=95,
        min=0,
        max=100,
    )

    @cached_property
    def rules(self) -> HealthRules:
        limit = self.max_fenced
        return HealthRules(
            grace=self.grace,
            hold_down=self.hold_down,
            enforce=self.fencing == "enforce",
            max_fenced=None if limit.endswith("%") else int(limit),
            max_fenced_percent=int(limit.rstrip("%")),
            max_temperature=self.max_temperature,
            max_single_bit_errors=self.max_single_bit_errors,
            max_double_bit_errors=self.max_double_bit_errors,
            ignored_xids=frozenset(self.ignored_xids),
            unhealthy_xids=frozenset(self.unhealthy_xids),
        )
