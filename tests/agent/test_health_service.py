"""The running service notices, fences, tells, and lets go."""

import json
import re
import time

import pytest

from lab import agent as node_agent
from lab import faults
from lab.promtool import promtool
from lab.waiting import until
from node_agent.model.hypervisor import FENCE_ANNOTATION

pytestmark = pytest.mark.slow

A2, ONE, TWO = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"


@pytest.fixture
def cards(placement, agent, name):
    """No resync comes in time to help."""
    agent.configure(
        discovery={"interval": 3600}, health={"grace": 0.3, "hold_down": 1, "interval": 0.1}
    )
    agent.json("sync")
    return lambda: len(placement.candidates(name, "CUSTOM_PCI_10DE_20F1:1"))


def test_a_silent_death_is_fenced_outlasts_kill_9_and_ends(cloud, agent, mixed, cards, name):
    agent.configure(DEFAULT={"use_json": True})
    with agent.running() as process:
        until(lambda: cards() == 2)
        faults.fall_off_bus(mixed, ONE)
        until(lambda: cloud.fences(name).get(ONE, {}).get("effective"))
        until(lambda: len(cloud.events(name)) == 2)
        process.kill()
    records = [json.loads(line) for line in agent.log().splitlines()]
    assert {"pci_address": ONE, "event": "GPUFenced"}.items() <= next(
        each["extra"] for each in records if "is fenced" in each["message"]
    ).items()
    writes = cloud.writes()
    with agent.running():
        until(lambda: agent.api.metric("gpu_fence_effective", pci_address=ONE))
        assert (cards(), cloud.writes()) == (1, writes)
        faults.answer_again(mixed, ONE)
        until(lambda: cloud.fences(name)[ONE].get("liftsAt"))
        until(lambda: cards() == 2)
        until(lambda: len(cloud.events(name)) == 4)
    assert [(each["type"], each["reason"]) for each in cloud.events(name)] == [
        *(("Warning", "GPUUnhealthy"), ("Warning", "GPUFenced")),
        *(("Normal", "GPUHealthy"), ("Normal", "GPUUnfenced")),
    ]
    assert "GPUFenced" in cloud.kubernetes.kubectl("describe", "hypervisor", name)


def test_commands_beside_the_service_do_not_fight_it(cloud, placement, agent, cards, name):
    with agent.running():
        until(lambda: cards() == 2)
        writes = len(placement.agent_writes())
        for _ in range(2):
            agent.json("fence", ONE, "--reason", "fan")
            until(lambda: agent.api.metric("gpu_fenced", pci_address=ONE))
            assert cards() == 1
            agent.json("unfence", ONE)
            until(lambda: not agent.api.metric("gpu_fenced", pci_address=ONE))
            assert cards() == 2
        until(lambda: not cloud.fences(name))
    assert len(placement.agent_writes()) == writes + 4
    assert [each["reason"] for each in cloud.events(name)] == ["GPUFenced", "GPUUnfenced"] * 2


def test_the_annotation_is_seen_at_once(cloud, kubernetes, agent, cards, name):
    with agent.running():
        until(lambda: cards() == 2)
        time.sleep(1.5)
        kubernetes.annotate(name, FENCE_ANNOTATION, json.dumps({ONE: "fan"}))
        until(lambda: cards() == 1)
        kubernetes.annotate(name, FENCE_ANNOTATION, "{oops")
        until(lambda: "lifts no fence" in cloud.conditions(name)["GPUHealthy"]["message"])
        assert cards() == 1
        kubernetes.annotate(name, FENCE_ANNOTATION, None)
        until(lambda: cards() == 2)


def test_dcgm_is_followed_and_the_metrics_pass_promtool(cloud, agent, exporter, cards, name):
    agent.configure(health={"dcgm_url": exporter.url, "dcgm_interval": 0.1})
    exporter.status = 503
    with agent.running():
        api = agent.api
        until(lambda: api.metric("source_errors_total", source="dcgm"))
        assert api.metric("source_last_success_timestamp_seconds", source="dcgm") == 0
        exporter.show(ONE, ECC_DBE_VOL_TOTAL=1)
        exporter.status = 200
        until(lambda: api.metric("gpu_fence_effective", pci_address=ONE))
        assert cards() == 1
        assert api.metric("gpu_fault", reason="DoubleBitEcc", pci_address=ONE) == 1
        assert api.metric("gpu_health", health="Healthy", pci_address=TWO) == 1
        assert api.metric("gpu_mdevs_available", pci_address=A2, type="nvidia-746") == 3
        assert api.metric("findings", code="GPU_UNHEALTHY") == 1
        assert [api.call("GET", path).status for path in ("/healthz", "/readyz")] == [200, 200]
        text = api.call("GET", "/metrics").text

        agent.json("unfence", ONE, "--clear-faults")
        scans = api.metric("scan_duration_seconds_count")
        until(lambda: api.metric("scan_duration_seconds_count") > scans + 3)
        assert cards() == 2
    promtool("check", "metrics", stdin=text)
    used = set(re.findall(r"node_agent_(?!fabric_)\w+", node_agent.output("generate", "alerts")))
    assert used <= set(re.findall(r"^(?:# TYPE )?(node_agent_\w+)", text, re.MULTILINE))
