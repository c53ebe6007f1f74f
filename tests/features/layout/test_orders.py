"""An order from `reslice` takes one card all the way to Placement."""

import json
from datetime import UTC, datetime

import pytest

from lab import agent
from lab.waiting import until
from node_agent.policy import leases

GPU, OTHER = "0000:17:00.0", "0000:3b:00.0"
T4_1Q, T4_4Q = "CUSTOM_VGPU_NVIDIA_230", "CUSTOM_VGPU_NVIDIA_232"


# Every test that has `command` needs the cluster's one place.
pytestmark = pytest.mark.xdist_group("restarts of Nova")


@pytest.fixture
def reslice(nova_host, kubernetes):
    def run(*arguments, status=0):
        desk = (
            "--config-file",
            "/dev/null",
            "reslice",
            "--kubeconfig",
            kubernetes.admin_kubeconfig,
        )
        done = agent.command(*desk, "--host", nova_host.name, *arguments, "--format", "json")
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)["cards"] if done.stdout else done.stderr

    return run


MORE_SMALL = ("--free", "T4-1Q=1", "--free", "T4-4Q=0", "--rest", "0", "--apply")


def test_an_order_takes_one_card_to_placement_outlasts_the_cluster_and_is_undone(
    nova_host, command, reslice
):
    site = nova_host.site
    site.driver.add(OTHER, "T4")
    site.apply("{vgpu: T4-4Q}")
    with site.agent.running():
        assert reslice(*MORE_SMALL[:4], "--apply", status=1) == []  # Both have just changed.
        assert [card["pciAddress"] for card in reslice(*MORE_SMALL)] == [GPU]

        def is_on_sale():
            assert reslice(*MORE_SMALL) == []
            return nova_host.on_sale() == {T4_1Q, T4_4Q} and nova_host.is_open()

        until(is_on_sale, 90)
        until(lambda: set(site.states().values()) == {"applied"} and not site.fences())
    assert (reslice(*MORE_SMALL), site.cards()[GPU]["order"]["by"]) == ([], "lab")
    assert "lab has ordered T4-1Q" in site.json("show", GPU)["layout"]

    site.driver.reboot()
    site.apply(flags=["--boot"])
    assert [list(site.driver.vgpus(card)) for card in (GPU, OTHER)] == [["T4-1Q"], ["T4-4Q"]]

    assert len(reslice("--undo", "--apply")) == 1
    site.apply()
    assert (nova_host.on_sale(), site.cards()[GPU]["order"]) == ({T4_4Q}, None)


def test_a_card_that_has_got_a_tenant_stays_on_sale_and_the_next_run_picks_another(
    nova_host, command, reslice, kubernetes
):
    site = nova_host.site
    site.driver.add(OTHER, "T4")
    site.apply("{vgpu: T4-4Q}")
    site.json("sync")
    spec = {"renewTime": datetime.now(UTC).strftime("%FT%T.%fZ"), "leaseDurationSeconds": 600}
    lease = {"metadata": {"name": "node-agent.reslice"}, "spec": spec}
    kubernetes.call("POST", leases.path("default"), lease)
    assert "Another `reslice`" in reslice(*MORE_SMALL, status=1)
    expired = {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}}
    kubernetes.merge(leases.path("default") + "/node-agent.reslice", expired)
    assert [card["pciAddress"] for card in reslice(*MORE_SMALL)] == [GPU]

    build = nova_host.placement.allocate(f"{nova_host.name}_pci_0000_17_00_0", **{T4_4Q: 1})
    assert (site.apply(), site.fences()) == ([], {})
    site.json("sync")
    assert [card["pciAddress"] for card in reslice(*MORE_SMALL)] == [OTHER]
    nova_host.placement.call("DELETE", build)
    site.apply()
    assert [list(site.driver.vgpus(card)) for card in (GPU, OTHER)] == [["T4-4Q"], ["T4-1Q"]]


def test_without_kubernetes_a_saved_plan_is_ordered_kept_and_undone(nova_host, command, tmp_path):
    site, folder = nova_host.site, tmp_path / "fleet"
    folder.mkdir()
    (tmp_path / "plan.json").write_text('{"cards": []}')
    assert "from its Hypervisor" in site.run("layout", "order", tmp_path / "plan.json").err
    site.agent.configure(kubernetes={"enabled": False})
    site.driver.add(OTHER, "T4")
    site.apply("{vgpu: T4-4Q}")

    def plan(*arguments):
        (folder / "host.json").write_text(site.run("status").out)
        done = site.run("reslice", "--fleet", folder, *arguments, "--format", "json")
        (tmp_path / "plan.json").write_text(done.out)
        return [(card["pciAddress"], card["to"]) for card in json.loads(done.out)["cards"]]

    def order(*flags):
        return len(site.json("layout", "order", tmp_path / "plan.json", *flags)["changes"])

    assert plan(*MORE_SMALL[:-1]) == [(GPU, "T4-1Q")]
    assert (order("--dry-run"), order(), order()) == (1, 1, 0)
    site.apply()
    assert (order(), nova_host.on_sale()) == (0, {T4_1Q, T4_4Q})
    assert plan(*MORE_SMALL[:-1]) == []
    site.driver.reboot()
    site.apply(flags=["--boot"])
    assert list(site.driver.vgpus(GPU)) == ["T4-1Q"]

    assert (plan("--undo"), order(), order()) == ([(GPU, None)], 1, 0)
    site.apply()
    assert nova_host.on_sale() == {T4_4Q}
    assert "is not a plan" in site.run("layout", "order", site.file).err
