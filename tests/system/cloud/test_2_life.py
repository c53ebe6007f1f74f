"""The rest of a card's life on a real cloud, by the manual's commands. The order matters."""

import json
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from lab import agent
from lab.realcloud import pod
from lab.realcloud.cloud import (
    LARGE_VGPU_FLAVOR,
    PAIR_FLAVOR,
    VF_FLAVOR,
    VGPU_FLAVOR,
    WHOLE_FLAVOR,
    WHOLE_VGPU_CARD_FLAVOR,
)
from lab.realcloud.compute import (
    METRICS_PORT,
    OTHER_VGPU_CARD,
    REMOVABLE,
    VGPU_CARD,
    WHOLE,
    WITH_AUDIO,
)
from lab.servers.prometheus import Prometheus
from lab.waiting import until

pytestmark = pytest.mark.cloud


def set_service(cloud, host, state):
    cloud.shell(f"openstack compute service set --{state} {host.name} nova-compute")
    trait, is_off = "COMPUTE_STATUS_DISABLED", state == "disable"
    host.wait(lambda: (trait in cloud.placement.traits(host.name)) == is_off)


def findings_logged(host, since):
    return re.findall(r"(?:ERROR|WARNING) \S+ \[-\] ([A-Z_]+):", host.agent_log()[since:])


def card_of_mdev(host, server):
    (mdev,) = host.hostdevs(server)[1]
    return host.output(f"basename $(dirname $(realpath /sys/bus/mdev/devices/{mdev}))")


def test_onboarding_tries_the_idle_cards_and_spares_the_tenant(real_cloud, hv1):
    set_service(real_cloud, hv1, "disable")
    cleanings = hv1.history(WHOLE, "cleaning")
    result = hv1.agent("onboard")
    checks = {(check["name"], check["device"]): check["message"] for check in result["checks"]}
    assert "has no room" in checks["mdev_test", VGPU_CARD]  # The layout has filled it.
    assert "opens, and is viable" in checks["vfio_group", WHOLE]
    assert "a guest holds the card" in checks["vfio_group", WITH_AUDIO]
    set_service(real_cloud, hv1, "enable")
    hv1.wait(lambda: len(real_cloud.offered(hv1)) == 5)
    assert hv1.history(WHOLE, "cleaning") == cleanings


def test_servers_boot_with_a_vf_and_with_an_mdev(real_cloud, hv1):
    with_vf = real_cloud.servers.boot(VF_FLAVOR, "vf")
    with_mdev = real_cloud.servers.boot(VGPU_FLAVOR, "mdev")
    assert hv1.hostdevs(with_vf)[0] in (["0000:84:10.0"], ["0000:84:10.2"])
    assert card_of_mdev(hv1, with_mdev) in (VGPU_CARD, OTHER_VGPU_CARD)
    assert [f for f in hv1.agent("doctor")["findings"] if f["severity"] != "info"] == []


def test_a_fault_under_a_guest_is_fenced_and_repaired_once_the_guest_has_left(real_cloud, hv1):
    servers, logged = real_cloud.servers, len(hv1.agent_log())
    card = card_of_mdev(hv1, servers.named("mdev"))
    hv1.run(f"echo 'NVRM: Xid (PCI:{card[:-2]}): 119, pid=1, name=lab' >/dev/kmsg")
    hv1.wait(lambda: card not in real_cloud.offered(hv1))
    assert card_of_mdev(hv1, servers.named("mdev")) == card
    assert card_of_mdev(hv1, servers.boot(VGPU_FLAVOR, "other mdev")) != card
    assert hv1.history(card, "reset") == []

    servers.delete(servers.named("mdev"))
    (repair,) = hv1.wait(lambda: hv1.history(card, "reset"))
    assert "has passed" in repair["message"]
    hv1.wait(lambda: card in real_cloud.offered(hv1))
    assert hv1.agent(f"reset {card}")["passed"]
    hv1.wait(lambda: card in real_cloud.offered(hv1))
    assert findings_logged(hv1, logged) == []


def test_a_label_leads_to_a_flavor_that_boots_while_builds_arrive(real_cloud, hv1, record_property):
    servers = real_cloud.servers
    tenant = servers.named("other mdev")
    # That card is the host's console, so the other is the one that can be passed through.
    if card_of_mdev(hv1, tenant) != VGPU_CARD:
        servers.delete(tenant)
        hv1.api("PUT", f"fences/{OTHER_VGPU_CARD}", {"reason": "kept"})
        tenant = servers.boot(VGPU_FLAVOR, "other mdev")
        hv1.api("DELETE", "fences")
    hv1.let_agent_restart_nova()
    real_cloud.set_up_for_all_layouts()
    run = hv1.output(f"virsh domid {tenant['id']}")
    logged, outcomes, done = len(hv1.agent_log()), [], threading.Event()

    def keep_building():
        while not done.wait(3):
            server = servers.boot(VF_FLAVOR, "passing")
            is_refused = "No valid host" in server.get("fault", {}).get("message", "")
            outcomes.append("refused" if is_refused else server["status"])
            servers.delete(server)

    def first_boot(flavor):
        def attempt():
            server = servers.boot(flavor, "first")
            if server["status"] == "ACTIVE":
                return server
            assert "No valid host" in server["fault"]["message"]
            servers.delete(server)
            layout = real_cloud.published.conditions(hv1.name)["GPULayoutApplied"]
            assert layout["reason"] != "Failed", layout["message"]
            return None

        return until(attempt, 1800, pause=2)

    def relabel(layout, flavor):
        """Return the devices of the first server that boots, and how long that has taken."""
        began = time.monotonic()
        real_cloud.label(hv1, layout)
        server = first_boot(flavor)
        seconds = round(time.monotonic() - began)
        functions, mdevs = hv1.hostdevs(server)
        kinds = [hv1.output(f"cat /sys/bus/mdev/devices/{m}/mdev_type/name") for m in mdevs]
        servers.delete(server)
        return functions + kinds, seconds

    devices, seconds = relabel("large", LARGE_VGPU_FLAVOR)
    record_property("seconds from a label to a boot", seconds)
    assert devices == ["LAB-2Q"]
    began = time.monotonic()
    hv1.run("systemctl restart nova-compute")
    server = first_boot(LARGE_VGPU_FLAVOR)
    record_property("seconds from a bare restart to a boot", round(time.monotonic() - began))
    servers.delete(server)

    with ThreadPoolExecutor() as pool:
        builds = pool.submit(keep_building)
        try:
            assert relabel("whole", WHOLE_VGPU_CARD_FLAVOR)[0] == [OTHER_VGPU_CARD]
            hv1.kill_agent_at_each_stage()
            assert relabel("large", LARGE_VGPU_FLAVOR)[0] == ["LAB-2Q"]
            assert {"closing", "restarting", "reporting"} <= set(hv1.stages_of_kills())
            real_cloud.label(hv1, "lab")
            small = partial(real_cloud.placement.candidates, hv1.name, "CUSTOM_VGPU_LABGPU_1:4")
            hv1.wait(
                lambda: small() and real_cloud.placement.candidates(hv1.name, "MEMORY_MB:1"), 1800
            )
        finally:
            done.set()
        builds.result()
    record_property("builds", Counter(outcomes))
    assert set(outcomes) == {"ACTIVE", "refused"}
    assert hv1.output(f"virsh domid {tenant['id']}") == run
    # The restart during which the agent was killed may have been made twice.
    assert hv1.agent_log()[logged:].count("nova: restart nova-compute") in (4, 5)
    assert "still schedulable" not in hv1.agent_log()[logged:]
    assert findings_logged(hv1, logged) == []


def test_every_server_starts_after_a_reboot(real_cloud, hv1):
    servers = real_cloud.servers.all()
    before = [hv1.hostdevs(server) for server in servers]
    logged = len(hv1.agent_log())
    hv1.reboot()
    hv1.wait_for_nova()
    assert (len(before), [hv1.hostdevs(server) for server in servers]) == (3, before)
    hv1.wait(lambda: len(real_cloud.offered(hv1)) == 5)
    assert findings_logged(hv1, logged) == []


def test_a_resize_takes_two_other_cards_and_the_old_one_is_cleaned(real_cloud, hv1):
    servers, earlier = real_cloud.servers, len(hv1.history(WITH_AUDIO, "cleaning"))
    resized = servers.resize(servers.named("whole"), PAIR_FLAVOR)
    assert hv1.hostdevs(resized)[0] == [WHOLE, REMOVABLE]
    hv1.wait(lambda: WITH_AUDIO in real_cloud.offered(hv1))
    assert hv1.wait(lambda: hv1.history(WITH_AUDIO, "cleaning")[earlier:])


def test_a_second_host_joins(real_cloud, hv1):
    hv2 = real_cloud.hosts[1]
    alone = hv1.run("node-agent preflight --format json 2>/dev/null", check=False)[1]
    assert not json.loads(alone)["evictable"]
    pod.build_disk(hv2.hardware.disks[-1])
    real_cloud.add_host(hv2)
    assert hv2.nova_errors() == []


def test_the_guests_move_there_as_preflight_has_planned(real_cloud, hv1):
    hv2, servers = real_cloud.hosts[1], real_cloud.servers
    leaving = sorted(s["id"] for s in servers.all() if s["OS-EXT-SRV-ATTR:host"] == hv1.name)
    errors = hv2.nova_errors()
    # On a move, Nova takes any free card in place of the allocated one, which fails if it is for
    # one-time use. So no more are left free than the guest needs.
    assert servers.boot(WHOLE_FLAVOR, "neighbour", hv2.name)["status"] == "ACTIVE"
    set_service(real_cloud, hv1, "disable")
    plan = hv1.agent("preflight")["instances"]
    assert sorted(move["id"] for move in plan) == leaving
    for move in plan:
        shape = [len(devices) for devices in hv1.hostdevs(move)]
        moved = servers.migrate(move, move["destination"])
        assert [len(devices) for devices in hv2.hostdevs(moved)] == shape
    hv1.wait(lambda: len(real_cloud.offered(hv1)) == 6)
    assert hv2.nova_errors() == errors


def test_a_host_is_decommissioned_deleted_and_joins_again(real_cloud, hv1):
    assert hv1.agent("decommission")["errors"] == []
    assert hv1.output("ls /sys/bus/mdev/devices") == ""
    hv1.run("systemctl stop nova-compute")
    listing = f"openstack compute service list --host {hv1.name} -f value -c ID"
    real_cloud.shell(f"openstack compute service delete $({listing})")
    assert real_cloud.placement.names(hv1.name) == []

    # Nova refuses to start with the identity of a service that was deleted.
    hv1.run("rm /var/lib/nova/compute_id")
    assert hv1.run("node-agent onboard", check=False)[0] == 1
    hv1.run("node-agent layout apply; systemctl start nova-compute")
    real_cloud.wait_until_schedulable(hv1)
    assert hv1.agent("onboard")["passed"]
    server = real_cloud.servers.boot(VGPU_FLAVOR, "back", hv1.name)
    assert card_of_mdev(hv1, server) in (VGPU_CARD, OTHER_VGPU_CARD)
    server = real_cloud.servers.boot(WHOLE_FLAVOR, "back", hv1.name)
    assert len(hv1.hostdevs(server)[0]) == 1
    real_cloud.servers.delete(*(s for s in real_cloud.servers.all() if s["name"] == "back"))
    hv1.wait(lambda: len(real_cloud.offered(hv1)) == 6)


def test_a_card_that_is_pulled_out_fires_one_alert_even_after_nova_has_dropped_it(
    real_cloud, hv1, tmp_path
):
    target, logged = f"127.0.0.1:{hv1.serves[METRICS_PORT]}", len(hv1.agent_log())
    with Prometheus(tmp_path, target, agent.output("generate", "alerts")) as prometheus:
        hv1.monitor("device_del", id="removable")
        hv1.wait(lambda: REMOVABLE not in real_cloud.offered(hv1))
        hv1.run("systemctl restart nova-compute")
        hv1.wait(lambda: not real_cloud.placement.find(f"{hv1.name}_{REMOVABLE}"))
        assert hv1.api("POST", "sync")["errors"] == []
        alert = hv1.wait(lambda: prometheus.alerts().get("GPUUnhealthy"))
        assert alert["labels"]["pci_address"] == REMOVABLE
        assert "Slot: " in alert["annotations"]["description"]
        assert prometheus.query("min_over_time(node_agent_gpu_fence_effective[20s]) == 1")
        assert "GPUFenceIneffective" not in prometheus.alerts("pending")

        panels = json.loads(agent.output("generate", "dashboard"))["panels"]
        queries = {p["title"]: p["targets"][0]["expr"].replace("$host", ".*") for p in panels}
        answers = {title: prometheus.query(query) for title, query in queries.items()}
        assert [title for title, answer in answers.items() if not answer] == []
        totals = {title: answers[title][0]["value"][1] for title in ("Fenced", "Unhealthy")}
        assert totals == {"Fenced": "1", "Unhealthy": "1"}
        assert answers["Still schedulable, but should not be"][0]["value"][1] == "0"
    assert "still schedulable" not in hv1.agent_log()[logged:]
    assert "PROVIDER_DEVICE_GONE" not in findings_logged(hv1, logged)
