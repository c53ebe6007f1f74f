"""The service in this process, with no threads of its own and on a clock that a test moves."""

import time
from pathlib import Path
from typing import Self

from lab.agent import settings_of
from node_agent.agent.feature import build_agent
from node_agent.model.snapshot import Snapshot
from node_agent.service import FEATURES


class Clock:
    """It starts at the real time, and then moves only when it is told to."""

    def __init__(self) -> None:
        self.now = time.time()

    def time(self) -> float:
        return self.now

    def monotonic(self) -> float:
        return self.now


class SteppedService:
    """The program's own Agent and controllers. Its configuration has Kubernetes switched off."""

    def __init__(self, config: Path, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        settings = settings_of(config, publishes=True)
        self.agent = build_agent(settings, FEATURES, dry_run=False, clock=self.clock)
        self.agent.scanner.on_snapshot = self._on_snapshot
        for reconciler in self.agent.reconcilers:
            reconciler.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.agent.close()
        self.agent.sources.close()

    def sync(self) -> None:
        """Scan and publish until what was read in Placement has been acted on there."""
        self.agent.reconcile()
        seen = self.agent.snapshot()
        if self.agent.scanner.scan(anew=False).uses != seen.uses:
            self.agent.reconcile(anew=False)

    def step(self, seconds: float = 0) -> None:
        """Let so much time pass, and then do all that is due."""
        self.clock.now += seconds
        self.sync()
        self.agent.runner.run_due()

    def _on_snapshot(self, snapshot: Snapshot) -> None:
        for reconciler in self.agent.reconcilers:
            reconciler.on_snapshot(snapshot)
