"""The [health] group."""

from oslo_config import cfg, types

from node_agent.conf.types import Seconds
from node_agent.model.health import HealthRules

GROUP = "health"
_DEFAULTS = HealthRules()
_XID = types.Integer(min=1, max=9999)

OPTIONS = [
    cfg.StrOpt(
        "fencing",
        default="enforce",
        mutable=True,
        choices=[
            ("enforce", "An Unhealthy GPU is taken out of scheduling."),
            ("report", "It is only reported. A fence that a person asks for is still made."),
        ],
        help="What a fault leads to.",
    ),
    cfg.Opt(
        "grace",
        type=Seconds(86400, shortest=0),
        default=_DEFAULTS.grace,
        mutable=True,
        help="Seconds for which a GPU may be gone, as during a reset, before it is faulty.",
    ),
    cfg.Opt(
        "hold_down",
        type=Seconds(30 * 86400, shortest=0),
        default=_DEFAULTS.hold_down,
        mutable=True,
        help="Seconds for which a fenced GPU must be healthy before it returns. It doubles with "
        "each relapse, up to a day.",
    ),
    cfg.StrOpt(
        "max_fenced",
        default=f"{_DEFAULTS.max_fenced_percent}%",
        regex=r"^([0-9]{1,4}|(100|[0-9]{1,2}) ?%)$",
        mutable=True,
        help="How many of a host's GPUs counters, logs and DCGM may fence: a number, or a share "
        "that is rounded down to no less than one. A GPU that is gone is always fenced.",
    ),
    cfg.Opt(
        "interval",
        type=Seconds(86400),
        default=10,
        mutable=True,
        help="Seconds between checks of each GPU's config space, link and error counts, of "
        "which the kernel announces no change.",
    ),
    cfg.BoolOpt(
        "kernel_log", default=True, help="Follow /dev/kmsg for Xids and fatal PCIe errors."
    ),
    cfg.ListOpt(
        "ignored_xids",
        item_type=_XID,
        default=[],
        mutable=True,
        help="Xids that count for nothing, beside those of applications.",
    ),
    cfg.ListOpt(
        "unhealthy_xids",
        item_type=_XID,
        default=[],
        mutable=True,
        help="Xids that make a GPU Unhealthy until it is reset, beside those of the hardware.",
    ),
    cfg.StrOpt(
        "dcgm_url",
        regex=r"^(https?://[^/\s]+(/\S*)?)?$",
        help="This host's dcgm-exporter, such as http://127.0.0.1:9400/metrics.",
    ),
    cfg.Opt(
        "dcgm_interval",
        type=Seconds(86400),
        default=30,
        mutable=True,
        help="Seconds between scrapes.",
    ),
    cfg.Opt(
        "dcgm_timeout",
        type=Seconds(600),
        default=3,
        mutable=True,
        help="Seconds that one scrape may take.",
    ),
    cfg.Opt(
        "dcgm_max_age",
        type=Seconds(86400),
        default=300,
        mutable=True,
        help="Seconds after which a value that carries a timestamp is stale.",
    ),
    cfg.IntOpt(
        "max_temperature",
        default=_DEFAULTS.max_temperature,
        min=1,
        mutable=True,
        help="Degrees Celsius above which a GPU is Degraded.",
    ),
    cfg.IntOpt(
        "max_single_bit_errors",
        default=_DEFAULTS.max_single_bit_errors,
        min=0,
        mutable=True,
        help="Single-bit ECC errors since the last reset above which a GPU is Degraded.",
    ),
    cfg.IntOpt(
        "max_double_bit_errors",
        default=_DEFAULTS.max_double_bit_errors,
        min=0,
        mutable=True,
        help="Double-bit ECC errors since the last reset above which a GPU is Unhealthy.",
    ),
    cfg.IntOpt(
        "max_memory_use",
        default=95,
        min=0,
        max=100,
        help="The memory utilisation, in percent, above which `generate alerts` alerts. A busy "
        "GPU is no fault.",
    ),
]


def rules(conf: cfg.ConfigOpts) -> HealthRules:
    group = conf.health
    most = group.max_fenced
    return HealthRules(
        grace=group.grace,
        hold_down=group.hold_down,
        enforce=group.fencing == "enforce",
        max_fenced=None if most.endswith("%") else int(most),
        max_fenced_percent=int(most.rstrip("%")),
        max_temperature=group.max_temperature,
        max_single_bit_errors=group.max_single_bit_errors,
        max_double_bit_errors=group.max_double_bit_errors,
        ignored_xids=frozenset(group.ignored_xids),
        unhealthy_xids=frozenset(group.unhealthy_xids),
    )
