"""The generated rules, run by Prometheus's own promtool."""

import pytest
import yaml

from lab.promtool import promtool

AGENT = 'instance="hv1",job="agent"'
GPU = f'{AGENT},pci_address="0000:17:00.0"'
DCGM = 'instance="hv1",gpu="0",UUID="GPU-0"'
MINUTES = 25 * 60

# For each alert: a series, the values that leave it quiet, and those that make it fire.
CASES = {
    "GPUUnhealthy": (f'node_agent_gpu_fault{{{GPU},health="Unhealthy",reason="X"}}', None, "1"),
    "GPUDegraded": (f'node_agent_gpu_fault{{{GPU},health="Degraded",reason="X"}}', None, "1"),
    "GPUFenceIneffective": (f"node_agent_gpu_fence_effective{{{GPU}}}", "1", "0"),
    "GPUFencedForLong": (f"node_agent_gpu_fenced{{{GPU}}}", "0", "1"),
    "GPUCleaningFailed": (f'node_agent_gpu_cleaning{{{GPU},state="failed"}}', None, "1"),
    "GPUWaitsForCleaning": (f'node_agent_gpu_cleaning{{{GPU},state="waiting"}}', None, "1"),
    "GPUAuditFailed": (f'node_agent_findings{{{AGENT},severity="error",code="X"}}', None, "2"),
    "GPUPartitionFailed": (f'node_agent_fabric_partitions{{{AGENT},state="Failed"}}', "0", "1"),
    "NodeAgentSourceDown": (f'node_agent_source_up{{{AGENT},source="dcgm"}}', "1", "0"),
    "NodeAgentPublisherDown": (f'node_agent_publisher_up{{{AGENT},publisher="x"}}', "1", "0"),
    "NodeAgentStuck": (f"node_agent_scan_duration_seconds_count{{{AGENT}}}", "1+1", "7"),
    "NodeAgentDown": (f"up{{{AGENT}}}", "1", "0"),
    "NodeAgentSilent": ('kube_lease_renew_time{namespace="default",lease="hv1"}', "0+60", "60"),
    "GPUDoubleBitErrors": (f"DCGM_FI_DEV_ECC_DBE_VOL_TOTAL{{{DCGM}}}", str(0x7FFFFFF2), "1"),
    "GPUSingleBitErrors": (f"DCGM_FI_DEV_ECC_SBE_VOL_TOTAL{{{DCGM}}}", "0", "1"),
    "GPUTooHot": (f"DCGM_FI_DEV_GPU_TEMP{{{DCGM}}}", "85", "86"),
    "GPUMemoryBusy": (f"DCGM_FI_DEV_MEM_COPY_UTIL{{{DCGM}}}", "95", "96"),
    "GPURowRemapFailed": (f"DCGM_FI_DEV_ROW_REMAP_FAILURE{{{DCGM}}}", "0", "1"),
    "VGPUUnlicensed": (
        f'DCGM_FI_DEV_VGPU_LICENSE_STATUS{{{DCGM},modelName="GRID A100-10C"}}',
        "1",
        "0",
    ),
}
RENAMED = {
    "GPUTooHot": (f"DCGM_FI_DEV_GPU_TEMP_CELSIUS{{{DCGM}}}", "85", "86"),
    "GPUMemoryBusy": (f"DCGM_FI_DEV_MEMORY_UTIL_RATIO{{{DCGM}}}", "0.95", "0.96"),
    "GPURowRemapFailed": (f"DCGM_FI_DEV_ROW_REMAP_FAILED{{{DCGM}}}", "0", "1"),
}
ALWAYS = [
    ('kube_lease_owner{namespace="default",lease="hv1",owner_kind="Hypervisor"}', "1"),
    ('kube_lease_renew_time{namespace="kube-node-lease",lease="hv1"}', "0"),
    ('up{instance="db1",job="other"}', "0"),
    ('DCGM_FI_DEV_VGPU_LICENSE_STATUS{gpu="1",modelName="NVIDIA A100-SXM4-40GB"}', "0"),
]


@pytest.fixture
def rules(cli, tmp_path):
    (tmp_path / "rules.yaml").write_text(cli("generate", "alerts").out)
    return tmp_path / "rules.yaml"


def scenario(series, firing):
    def values(start):
        return f"{start if '+' in start else start + '+0'}x{MINUTES}"

    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
    return {
        "interval": "1m",
        "input_series": [
            *({"series": s, "values": values(v)} for s, v in (*series, *ALWAYS) if v),
            # An agent that is down gave its last sample more than a day ago.
            {"series": f"node_agent_build_info{{{AGENT}}}", "values": "1 1 stale"},
        ],
        "promql_expr_test": [{"expr": query, "eval_time": f"{MINUTES}m", "exp_samples": samples}],
    }


def test_each_alert_fires_for_its_own_cause_and_not_short_of_it(rules, tmp_path):
    groups = yaml.safe_load(rules.read_text())["groups"]
    assert {rule["alert"] for group in groups for rule in group["rules"]} == CASES.keys()
    cases = [*CASES.items(), *RENAMED.items()]
    tests = [scenario([(series, quiet) for _, (series, quiet, _) in cases], [])]
    tests += [scenario([(series, loud)], [name]) for name, (series, _, loud) in cases]
    document = {"rule_files": [str(rules)], "evaluation_interval": "5m", "tests": tests}
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(document))
    promtool("check", "rules", rules)
    promtool("test", "rules", tmp_path / "tests.yaml")


def test_the_rules_take_the_configured_thresholds(cli, tmp_path):
    (tmp_path / "agent.conf").write_text("[health]\nmax_temperature = 70\n")
    done = cli("--config-file", tmp_path / "agent.conf", "generate", "alerts")
    rules = {rule["alert"]: rule for rule in yaml.safe_load(done.out)["groups"][1]["rules"]}
    assert rules["GPUTooHot"]["expr"].endswith("> 70")
