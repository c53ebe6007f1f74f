"""Prometheus alerting rules, for the agent's metrics and for dcgm-exporter's."""

from typing import Any

from node_agent.model.health import HealthRules
from node_agent.policy import dcgm, leases

_GPU = "{{ $labels.pci_address }} on {{ $labels.instance }}"
_DCGM_GPU = "GPU {{ $labels.gpu }} ({{ $labels.UUID }}) on {{ $labels.instance }}"
_HAVE_OWN_ALERTS = "GPU_UNHEALTHY|GPU_OFF_BUS|CLEANING_FAILED"
_DOCTOR = "Run `node-agent doctor` on the host."
# A join would make these labels of the alert, which would then start anew as each guest leaves.
_WHERE = (
    '{{ with printf "node_agent_gpu_location_info{instance=%q,pci_address=%q}" $labels.instance '
    "$labels.pci_address | query }}{{ with first . }}"
    'Slot: {{ or (label "slot" .) "unknown" }}. '
    'Instances: {{ or (label "instances" .) "none" }}. {{ end }}{{ end }}'
)
_SHOW = f"{_WHERE}`node-agent show {{{{ $labels.pci_address }}}}` has the next step."
RUNBOOK = "docs/troubleshooting.md"


def rules(
    limits: HealthRules, max_memory_use: int, interval: float, runbook: str
) -> dict[str, Any]:
    """Return the rule groups. `interval` is the agent's resync interval in seconds."""
    groups = {
        "node-agent": _agent_rules(interval),
        "node-agent-dcgm": _dcgm_rules(limits, max_memory_use),
    }
    for rule in (rule for each in groups.values() for rule in each):
        rule["annotations"]["runbook_url"] = f"{runbook}#{rule['alert'].lower()}"
    return {"groups": [{"name": name, "rules": each} for name, each in groups.items()]}


def _agent_rules(interval: float) -> list[dict[str, Any]]:
    window = f"{max(600, round(5 * interval))}s"
    return [
        _rule(
            "GPUUnhealthy",
            'node_agent_gpu_fault{health="Unhealthy"}',
            ("1m", "critical"),
            f"{_GPU} is Unhealthy: {{{{ $labels.reason }}}}",
            _SHOW,
        ),
        _rule(
            "GPUDegraded",
            'node_agent_gpu_fault{health="Degraded"}',
            ("15m", "warning"),
            f"{_GPU} is Degraded: {{{{ $labels.reason }}}}",
            f"It stays schedulable. {_SHOW}",
        ),
        _rule(
            "GPUFenceIneffective",
            "node_agent_gpu_fence_effective == 0",
            ("5m", "critical"),
            f"{_GPU} is still schedulable, although it should not be",
            _SHOW,
        ),
        _rule(
            "GPUFencedForLong",
            "node_agent_gpu_fenced == 1",
            ("1d", "info"),
            f"{_GPU} has been fenced for a day",
            _SHOW,
        ),
        _rule(
            "GPUCleaningFailed",
            'node_agent_gpu_cleaning{state="failed"}',
            ("1m", "warning"),
            f"{_GPU} has failed its cleaning, and is not offered",
            f"{_WHERE}`node-agent history` has the checks, and `node-agent clean` tries again.",
        ),
        _rule(
            "GPUWaitsForCleaning",
            'node_agent_gpu_cleaning{state="waiting"}',
            ("30m", "warning"),
            f"{_GPU} has waited half an hour to be cleaned",
            f"It is not offered meanwhile. {_DOCTOR}",
        ),
        _rule(
            "GPUAuditFailed",
            f'node_agent_findings{{severity="error",code!~"{_HAVE_OWN_ALERTS}"}} > 0',
            ("15m", "warning"),
            "{{ $labels.instance }} has the finding {{ $labels.code }}",
            _DOCTOR,
        ),
        _rule(
            "GPUPartitionFailed",
            'node_agent_fabric_partitions{state="Failed"} > 0',
            ("10m", "warning"),
            "A partition of {{ $labels.size }} GPUs on {{ $labels.instance }} keeps failing",
            "`node-agent fabric list` has the cause.",
        ),
        _rule(
            "NodeAgentSourceDown",
            "node_agent_source_up == 0",
            ("10m", "warning"),
            "The agent on {{ $labels.instance }} cannot read {{ $labels.source }}",
            "What it knows from there is old. The agent's log has the cause.",
        ),
        _rule(
            "NodeAgentPublisherDown",
            "node_agent_publisher_up == 0",
            ("10m", "warning"),
            "The agent on {{ $labels.instance }} cannot publish to {{ $labels.publisher }}",
            "Changes and fences do not arrive there. The agent's log has the cause.",
        ),
        _rule(
            "NodeAgentStuck",
            f"increase(node_agent_scan_duration_seconds_count[{window}]) == 0",
            ("5m", "critical"),
            "The agent on {{ $labels.instance }} has stopped looking at its host",
            "A failing GPU would go unnoticed. Read its log, and restart it.",
        ),
        _rule(
            "NodeAgentDown",
            # Its own series keeps it firing once the agent's last sample is a day old.
            "up == 0 and on (job, instance) "
            '(max_over_time(node_agent_build_info[1d]) or ALERTS{alertname="NodeAgentDown"})',
            ("10m", "warning"),
            "The agent on {{ $labels.instance }} does not answer",
            "Fences stay as they are, and no new one is made.",
        ),
        _rule(
            "NodeAgentSilent",
            f"time() - kube_lease_renew_time > {leases.duration(interval)} "
            'and on (namespace, lease) kube_lease_owner{owner_kind="Hypervisor"}',
            ("5m", "warning"),
            "The agent on {{ $labels.lease }} has let its Lease expire",
            "Its Hypervisor's status is old, and no plan counts its GPUs as free.",
        ),
    ]


def _dcgm_rules(limits: HealthRules, max_memory_use: int) -> list[dict[str, Any]]:
    def above(limit: float, *metrics: str) -> str:
        """Match once per card, however many MIG instances and pods repeat it, and skip blanks."""
        worst = (f"max by (instance, gpu, UUID) ({each} < {dcgm.BLANK})" for each in metrics)
        return " or ".join(f"{each} > {limit}" for each in worst)

    busy = (
        above(max_memory_use, dcgm.MEMORY_USE_PERCENT),
        above(max_memory_use / 100, dcgm.MEMORY_USE_RATIO),
    )
    licence = f'{dcgm.LICENCE}{{modelName=~"{dcgm.VGPU_MODEL}"}}'
    return [
        _rule(
            "GPUDoubleBitErrors",
            above(limits.max_double_bit_errors, dcgm.DOUBLE_BIT),
            ("0s", "critical"),
            f"{_DCGM_GPU} has double-bit ECC errors",
            "Move its guests, and reset or replace the card.",
        ),
        _rule(
            "GPURowRemapFailed",
            above(0, *dcgm.REMAP_FAILURE),
            ("0s", "critical"),
            f"{_DCGM_GPU} could not remap a memory row",
            "Move its guests, and return the card.",
        ),
        _rule(
            "GPUSingleBitErrors",
            above(limits.max_single_bit_errors, dcgm.SINGLE_BIT),
            ("0s", "warning"),
            f"{_DCGM_GPU} has single-bit ECC errors",
            "They were corrected. Many of them foretell a double-bit one.",
        ),
        _rule(
            "GPUTooHot",
            above(limits.max_temperature, *dcgm.TEMPERATURE),
            ("5m", "warning"),
            f"{_DCGM_GPU} is above {limits.max_temperature} degrees Celsius",
            "Check the fans and the airflow.",
        ),
        _rule(
            "GPUMemoryBusy",
            " or ".join(busy),
            ("30m", "info"),
            f"{_DCGM_GPU} has a memory utilisation above {max_memory_use}%",
            "This is load, and no fault.",
        ),
        _rule(
            "VGPUUnlicensed",
            f"min by (instance, gpu, UUID) ({licence}) == 0",
            ("15m", "warning"),
            f"{_DCGM_GPU} is a vGPU without a licence",
            "Its driver will throttle it. Check the licence server.",
        ),
    ]


def _rule(
    name: str, expression: str, urgency: tuple[str, str], summary: str, description: str
) -> dict[str, Any]:
    lasting, severity = urgency
    return {
        "alert": name,
        "expr": expression,
        "for": lasting,
        "labels": {"severity": severity},
        "annotations": {"summary": summary, "description": description},
    }
