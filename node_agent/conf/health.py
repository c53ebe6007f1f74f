"""The [health] group."""

from oslo_config import cfg, types

from node_agent.conf.group import Group, option
from node_agent.conf.types import Seconds
from node_agent.model.health import HealthRules

_DEFAULTS = HealthRules()
_XID = types.Integer(min=1, max=9999)


class HealthOptions(Group, section="health"):
    """Which signals are read, what counts as a fault, and what a fault leads to."""

    fencing: str = option(
        cfg.StrOpt,
        default="enforce",
        mutable=True,
        choices=[
            ("enforce", "An Unhealthy GPU is taken out of scheduling."),
            ("report", "It is only reported. A fence that a person asks for is still made."),
        ],
        help="What a fault leads to.",
    )
    grace: float = option(
        cfg.Opt,
        type=Seconds(86400, shortest=0),
        default=_DEFAULTS.grace,
        mutable=True,
        help="Seconds for which a GPU may be gone, as during a reset, before it is faulty.",
    )
    hold_down: float = option(
        cfg.Opt,
        type=Seconds(30 * 86400, shortest=0),
        default=_DEFAULTS.hold_down,
        mutable=True,
        help="Seconds for which a fenced GPU must be healthy before it returns. It doubles with "
        "each relapse, up to a day.",
    )
    max_fenced: str = option(
        cfg.StrOpt,
        default=f"{_DEFAULTS.max_fenced_percent}%",
        regex=r"^([0-9]{1,4}|(100|[0-9]{1,2}) ?%)$",
        mutable=True,
        help="How many of a host's GPUs counters, logs and DCGM may fence: a number, or a share "
        "that is rounded down to no less than one. A GPU that is gone is always fenced.",
    )
    interval: float = option(
        cfg.Opt,
        type=Seconds(86400),
        default=10,
        mutable=True,
        help="Seconds between checks of each GPU's config space, link and error counts, of "
        "which the kernel announces no change.",
    )
    kernel_log: bool = option(
        cfg.BoolOpt, default=True, help="Follow /dev/kmsg for Xids and fatal PCIe errors."
    )
    ignored_xids: tuple[int, ...] = option(
        cfg.ListOpt,
        item_type=_XID,
        default=[],
        mutable=True,
        help="Xids that count for nothing, beside those of applications.",
    )
    unhealthy_xids: tuple[int, ...] = option(
        cfg.ListOpt,
        item_type=_XID,
        default=[],
        mutable=True,
        help="Xids that make a GPU Unhealthy until it is reset, beside those of the hardware.",
    )
    dcgm_url: str | None = option(
        cfg.StrOpt,
        regex=r"^(https?://[^/\s]+(/\S*)?)?$",
        help="This host's dcgm-exporter, such as http://127.0.0.1:9400/metrics.",
    )
    dcgm_interval: float = option(
        cfg.Opt,
        type=Seconds(86400),
        default=30,
        mutable=True,
        help="Seconds between scrapes.",
    )
    dcgm_timeout: float = option(
        cfg.Opt,
        type=Seconds(600),
        default=3,
        mutable=True,
        help="Seconds that one scrape may take.",
    )
    dcgm_max_age: float = option(
        cfg.Opt,
        type=Seconds(86400),
        default=300,
        mutable=True,
        help="Seconds after which a value that carries a timestamp is stale.",
    )
    max_temperature: int = option(
        cfg.IntOpt,
        default=_DEFAULTS.max_temperature,
        min=1,
        mutable=True,
        help="Degrees Celsius above which a GPU is Degraded.",
    )
    max_single_bit_errors: int = option(
        cfg.IntOpt,
        default=_DEFAULTS.max_single_bit_errors,
        min=0,
        mutable=True,
        help="Single-bit ECC errors since the last reset above which a GPU is Degraded.",
    )
    max_double_bit_errors: int = option(
        cfg.IntOpt,
        default=_DEFAULTS.max_double_bit_errors,
        min=0,
        mutable=True,
        help="Double-bit ECC errors since the last reset above which a GPU is Unhealthy.",
    )
    max_memory_use: int = option(
        cfg.IntOpt,
        default=95,
        min=0,
        max=100,
        help="The memory utilisation, in percent, above which `generate alerts` alerts. A busy "
        "GPU is no fault.",
    )

    @property
    def rules(self) -> HealthRules:
        most = self.max_fenced
        return HealthRules(
            grace=self.grace,
            hold_down=self.hold_down,
            enforce=self.fencing == "enforce",
            max_fenced=None if most.endswith("%") else int(most),
            max_fenced_percent=int(most.rstrip("%")),
            max_temperature=self.max_temperature,
            max_single_bit_errors=self.max_single_bit_errors,
            max_double_bit_errors=self.max_double_bit_errors,
            ignored_xids=frozenset(self.ignored_xids),
            unhealthy_xids=frozenset(self.unhealthy_xids),
        )
