"""The shortest path through a real cloud: layout, boot, delete, clean, and boot again."""

import re

import pytest

from lab.realcloud.cloud import WHOLE_FLAVOR
from lab.realcloud.compute import REMOVABLE, WHOLE, WITH_AUDIO

pytestmark = [pytest.mark.xdist_group("real cloud"), pytest.mark.shortest_path]


def test_the_agent_and_nova_start_together_without_an_alarm(real_cloud, hv1):
    conditions = real_cloud.published.conditions(hv1.name)
    assert conditions["GPULayoutApplied"]["status"] == "True"
    alarms = [line for line in hv1.agent_log().splitlines() if re.search("ERROR|WARNING", line)]
    # Each card is cleaned once, and a fence is always worth a warning.
    assert [line for line in alarms if "is fenced until" not in line] == []
    findings = hv1.api("GET", "findings")["findings"]
    assert [finding for finding in findings if finding["severity"] != "info"] == []
    assert hv1.nova_errors() == []


def test_a_card_is_cleaned_between_two_tenants(real_cloud, hv1):
    servers = real_cloud.servers
    for other in (WHOLE, REMOVABLE):
        assert hv1.api("PUT", f"fences/{other}", {"reason": "kept"})["fence"]["effective"]
    earlier = len(hv1.history(WITH_AUDIO, "cleaning"))

    first = servers.boot(WHOLE_FLAVOR)
    assert (first["status"], hv1.hostdevs(first)) == ("ACTIVE", ([WITH_AUDIO], []))
    servers.delete(first)
    hv1.wait(lambda: WITH_AUDIO in real_cloud.offered(hv1))
    (cleaning,) = hv1.wait(lambda: hv1.history(WITH_AUDIO, "cleaning")[earlier:])
    assert "has passed its checks" in cleaning["message"]

    second = servers.boot(WHOLE_FLAVOR, "whole")
    assert (second["status"], hv1.hostdevs(second)) == ("ACTIVE", ([WITH_AUDIO], []))
    refused = servers.boot(WHOLE_FLAVOR)
    assert "No valid host" in refused["fault"]["message"]
    servers.delete(refused)
    assert hv1.api("DELETE", "fences")["errors"] == []
