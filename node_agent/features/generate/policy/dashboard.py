"""A Grafana dashboard of the fleet's GPUs, from the agents' metrics."""

from node_agent.model.plain_json import Json

_HOSTS = 'instance=~"$host"'
_SOURCE = {"type": "prometheus", "uid": "${source}"}
_WIDTH = 24
_HIDDEN_COLUMNS = ("Time", "Value", "__name__", "job")


def _metric(name: str, *matchers: str) -> str:
    return f"node_agent_{name}{{{','.join((_HOSTS, *matchers))}}}"


def _total(series: str) -> str:
    return f"sum({series}) or vector(0)"


_UNHEALTHY = _metric("gpu_health", 'health="Unhealthy"')
_FREE_VGPUS = (
    f"{_metric('gpu_vgpus_free')} unless on (instance, pci_address) {_metric('gpu_fenced')} == 1"
)
_PROBLEMS = _metric("findings", 'severity!="info"')

# Each row has a kind of panel, and then titles with their queries.
_ROWS = (
    (
        "stat",
        {
            "GPUs": _total(_metric("gpus")),
            "With guests": _total(f"{_metric('gpu_guests')} > bool 0"),
            "Fenced": _total(_metric("gpu_fenced")),
            "Unhealthy": _total(_UNHEALTHY),
            "Still schedulable, but should not be": _total(f"1 - {_metric('gpu_fence_effective')}"),
            "Not yet cleaned": _total(_metric("gpu_cleaning")),
        },
    ),
    (
        "table",
        {
            "Faults": f"max by (instance, pci_address, health, reason) ({_metric('gpu_fault')})",
            "Findings": f"max by (instance, code, severity) ({_PROBLEMS})",
        },
    ),
    (
        "timeseries",
        {
            "GPUs by model": f"sum by (model) ({_metric('gpu_info')})",
            "mdevs that can still be created": f"sum by (type) ({_metric('gpu_mdevs_available')})",
            "Vendor VFIO vGPUs that are free": (
                f"sum by (type, name) ({_FREE_VGPUS}) or on () vector(0)"
            ),
            "Cleanings and repairs in an hour": (
                f"sum by (kind, result) (increase({_metric('gpu_resets_total')}[1h]))"
            ),
        },
    ),
    (
        "timeseries",
        {
            "Agents by version": f"sum by (version) ({_metric('build_info')})",
            "Hosts that cannot read": f"sum by (source) (1 - {_metric('source_up')})",
            "Hosts that cannot publish": f"sum by (publisher) (1 - {_metric('publisher_up')})",
        },
    ),
)


def document() -> Json:
    panels: list[Json] = []
    top = 0
    for kind, queries in _ROWS:
        width, height = _WIDTH // len(queries), 4 if kind == "stat" else 8
        for column, (title, query) in enumerate(queries.items()):
            place = {"x": column * width, "y": top, "w": width, "h": height}
            panels.append({"id": len(panels) + 1, "gridPos": place, **_panel(kind, title, query)})
        top += height
    hosts = {
        "name": "host",
        "type": "query",
        "datasource": _SOURCE,
        "query": "label_values(node_agent_build_info, instance)",
        "refresh": 2,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
    }
    return {
        "uid": "node-agent",
        "title": "Hypervisor GPUs",
        "schemaVersion": 39,
        "time": {"from": "now-24h", "to": "now"},
        "templating": {
            "list": [{"name": "source", "type": "datasource", "query": "prometheus"}, hosts]
        },
        "panels": panels,
    }


def _panel(kind: str, title: str, query: str) -> Json:
    target: Json = {"refId": "A", "expr": query, "instant": kind != "timeseries"}
    panel: Json = {"type": kind, "title": title, "datasource": _SOURCE, "targets": [target]}
    if kind == "table":
        target["format"] = "table"
        hidden = {"excludeByName": dict.fromkeys(_HIDDEN_COLUMNS, True)}
        panel["transformations"] = [{"id": "organize", "options": hidden}]
    elif kind == "stat":
        panel["options"] = {"colorMode": "none"}
    return panel
