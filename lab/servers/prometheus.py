"""Prometheus, with the project's alerts, scraping one agent."""

import json
from pathlib import Path
from typing import Any

from lab import paths
from lab.servers.base import Server


class Prometheus(Server):
    def __init__(self, folder: Path, target: str, rules: str) -> None:
        """`target` is the agent's metrics address, and `rules` what `generate alerts` prints."""
        super().__init__(folder)
        (folder / "rules.yaml").write_text(rules)
        settings = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [
                {"job_name": "node-agent", "static_configs": [{"targets": [target]}]}
            ],
        }
        (folder / "prometheus.yaml").write_text(json.dumps(settings))

    def start(self) -> None:
        self._launch(
            paths.program(paths.PROMETHEUS, "prometheus"),
            *("--config.file=prometheus.yaml", "--storage.tsdb.path=data"),
            f"--web.listen-address=127.0.0.1:{self.port}",
        )
        self._wait_until_up(lambda: self.answers("/-/ready"))

    def query(self, expression: str) -> list[Any]:
        return list(self.get("/api/v1/query", query=expression)["data"]["result"])

    def alerts(self, state: str = "firing") -> dict[str, Any]:
        found = self.get("/api/v1/alerts")["data"]["alerts"]
        return {alert["labels"]["alertname"]: alert for alert in found if alert["state"] == state}
