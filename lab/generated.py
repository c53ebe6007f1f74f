"""The files under deploy/ that the agent prints. `python -m lab.generated` writes them again."""

import json
from pathlib import Path

import yaml

from lab import agent, paths

COMPONENTS = paths.PROJECT / "deploy/components"


def files() -> dict[Path, str]:
    def printed(what: str) -> str:
        return agent.output("--config-file", "/dev/null", "generate", what)

    def marked(what: str, text: str | None = None) -> str:
        comment = f"# From `node-agent generate {what}`. `./run generate` renews it."
        return f"{comment}\n{text or printed(what)}"

    rules = {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {"name": "node-agent", "namespace": "node-agent"},
        "spec": yaml.safe_load(printed("alerts")),
    }
    dashboard = json.dumps(json.loads(printed("dashboard")), indent=1) + "\n"
    return {
        COMPONENTS / "crds/crds.yaml": marked("crd"),
        COMPONENTS / "gates/gates.yaml": marked("gates"),
        COMPONENTS / "monitoring/rules.yaml": marked(
            "alerts", yaml.safe_dump(rules, sort_keys=False)
        ),
        COMPONENTS / "dashboard/node-agent.json": dashboard,
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
