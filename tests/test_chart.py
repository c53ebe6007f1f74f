"""The chart renders what kustomize does, and refuses wrong values."""

import json
import re
import subprocess

import pytest
import yaml

from lab import generated, paths
from lab.agent import settings_of
from lab.promtool import promtool
from node_agent import __version__
from node_agent.features.cleaning.settings import CleaningOptions
from node_agent.features.layout import layout_file

DEPLOY = paths.PROJECT / "deploy"


def helm(*arguments, values=None):
    command = [
        paths.program(paths.HELM, "helm"),
        *arguments,
        DEPLOY,
        "--kube-version=1.34.0",
        "-f",
        "-",
    ]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def rendered(namespace="node-agent", **values):
    done = helm("template", "-n", namespace, "release", values=values)
    assert done.returncode == 0, done.stderr
    return by_name(done.stdout)


def by_name(stream):
    return {(e["kind"], e["metadata"]["name"]): e for e in yaml.safe_load_all(stream) if e}


def in_order(value):
    """Sort the lists that merge by name."""
    if isinstance(value, dict):
        return {key: in_order(each) for key, each in value.items()}
    if isinstance(value, list):
        return sorted(
            map(in_order, value), key=lambda e: e.get("name", "") if isinstance(e, dict) else ""
        )
    return value


def test_the_generated_files_are_current():
    assert [path.name for path, text in generated.files().items() if path.read_text() != text] == []
    assert yaml.safe_load((DEPLOY / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.parametrize(
    "chosen", [[], ["privileged", "layout", "nova", "fabric", "kubelet", "koordinator"]]
)
def test_the_chart_and_kustomize_give_the_same_objects(tmp_path, chosen):
    names = [*chosen, "crds", "gates", "dashboard", "monitoring"]
    overlay = {
        "resources": ["deploy/base"],
        "components": [f"deploy/components/{each}" for each in names],
    }
    (tmp_path / "deploy").symlink_to(DEPLOY)
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    stream = subprocess.check_output(
        [paths.program(paths.KUBERNETES, "kubectl"), "kustomize", tmp_path], text=True
    )
    expected = by_name(
        re.sub(r"(name: node-agent(?:-host-programs)?)-[bcdfghkmt2-9]{10}\n", r"\1\n", stream)
    )
    del expected["Namespace", "node-agent"]
    found = rendered(components=chosen, monitoring={"enabled": True})
    pod = found["DaemonSet", "node-agent"]["spec"]["template"]
    del pod["metadata"]["annotations"], pod["spec"]["containers"][0]["imagePullPolicy"]
    pod["spec"]["containers"][0]["image"] = pod["spec"]["containers"][0]["image"].partition(":")[0]
    for (kind, _), each in found.items():
        if kind == "CustomResourceDefinition":
            assert each["metadata"].pop("annotations") == {"helm.sh/resource-policy": "keep"}
    assert in_order(found) == in_order(expected)


def test_the_values_reach_the_agent_the_pod_and_the_gates(tmp_path):
    selector = {"matchLabels": {"pool": "gpu"}}
    found = rendered(
        "gpu-system",
        config={
            "cleaning": {"enabled": True, "command": "check $x"},
            "discovery": {"interval": 1.5, "exclude": ["1002:74a1", "10de:20f1"]},
            "nova": {"version": 2025.1},
        },
        layout={"version": 1, "layouts": {"a": [{"address": "0000:17:00.0", "vgpu": "A2-4Q"}]}},
        gates={"selector": selector},
        image={"repository": "example.org/agent", "pullSecrets": ["pull"]},
        tolerations=[{"key": "mine", "operator": "Exists"}],
        resources={"limits": {"memory": "1Gi"}},
    )
    (tmp_path / "values.conf").write_text(found["ConfigMap", "node-agent"]["data"]["values.conf"])
    settings = settings_of(tmp_path / "values.conf")
    assert settings.of(CleaningOptions).command == ("check", "$x")
    assert (
        settings.discovery.interval,
        len(settings.discovery.exclude),
        settings.nova.release,
    ) == (1.5, 2, (2025, 1))
    layout = found["ConfigMap", "node-agent-layout"]["data"]["layout.yaml"]
    assert (
        str(layout_file.parse("", layout.encode())["a"].entries[0].addresses[0]) == "0000:17:00.0"
    )
    pod = found["DaemonSet", "node-agent"]["spec"]["template"]["spec"]
    assert (pod["hostPID"], pod["imagePullSecrets"], len(pod["tolerations"])) == (
        True,
        [{"name": "pull"}],
        4,
    )
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}
    text = json.dumps(list(found.values()))
    assert (text.count(json.dumps(selector)), "c5c3.io/gated" in text) == (5, False)
    assert (
        '"namespace": "node-agent"' in text,
        "serviceaccount:gpu-system:node-agent" in text,
    ) == (False, True)
    assert helm("lint", "--strict").returncode == 0


@pytest.mark.parametrize(
    "values",
    [
        {"gate": {}},
        {"crds": "yes"},
        {"components": ["layouts"]},
        {"config": {"placement": {"password": "x"}}},
        {"config": {"DEFAULT": {"host": "a\n[api]"}}},
    ],
)
def test_a_wrong_value_is_refused(values):
    assert "schema" in helm("template", "release", values=values).stderr


def test_the_dashboards_queries_are_valid_and_ask_for_documented_metrics(cli, tmp_path):
    panels = json.loads(cli("generate", "dashboard").out)["panels"]
    queries = [each["targets"][0]["expr"] for each in panels]
    rules = [{"record": f"panel{number}", "expr": each} for number, each in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yaml")
    manual = (paths.PROJECT / "docs/reference/operating.md").read_text()
    assert [
        n for n in re.findall(r"node_agent_(\w+)", " ".join(queries)) if f"`{n}`" not in manual
    ] == []
