"""Storms of faults on two hosts, each followed by a calm in which all must come right."""

import contextlib
import random
import time
from pathlib import Path

from lab.cloud import Cloud
from lab.servers.faulty import FaultyProxy
from lab.soak.nova_host import NovaHost
from lab.soak.owned_host import OwnedHost
from lab.soak.report import Report
from lab.soak.service import Service
from lab.waiting import until

_SHARE = 0.3
_STORM_FAULTS = 125
_CALM_SECONDS = 60


class Trial:
    def __init__(self, cloud: Cloud, folder: Path, seed: int, name: str = "soak") -> None:
        self._chance = random.Random(seed)
        self._report = report = Report()
        self._proxies = [FaultyProxy(each, seed) for each in (cloud.kubernetes, cloud.placement)]
        owned, beside_nova = (
            Service(cloud, self._proxies, folder / part, f"{name}-{part}", report.faults)
            for part in ("owned", "nova")
        )
        self._services = owned, beside_nova
        self._owned = OwnedHost(cloud, owned, folder / "owned", self._chance, report)
        self._nova = NovaHost(cloud, beside_nova, folder / "nova", self._chance, report)

    def run(self, count: int) -> Report:
        """Each host's first process lives through the first 60%, so that a leak would show."""
        with self._proxies[0], self._proxies[1], contextlib.ExitStack() as stack:
            stack.enter_context(self._nova.hardware())
            for service in self._services:
                stack.callback(service.close)
                service.start()
            self._calm()
            storm = min(_STORM_FAULTS, count // 5)
            while (done := self._count()) < count:
                may_kill = done >= 0.6 * count
                self._storm(done + storm, may_kill)
                self._calm()
                for service in () if may_kill else self._services:
                    self._report.usage.setdefault(service.agent.name, []).append(service.usage())
        for proxy in self._proxies:
            self._report.faults += proxy.injected
        return self._report

    def _count(self) -> int:
        return self._report.faults.total() + sum(each.injected.total() for each in self._proxies)

    def _storm(self, until_count: int, may_kill: bool) -> None:
        owned, nova = self._owned, self._nova
        nova.admit_tenant()  # In a storm, few cards are on sale.
        for proxy in self._proxies:
            proxy.share = _SHARE
        kills = [service.kill for service in self._services if may_kill]
        steps = [*owned.steps(), *nova.steps(), *kills]
        due = [*kills, nova.restart_nova, nova.change_layout, nova.turn_tenant_over]
        due += [owned.corrupt_state, owned.fill_disk] * (may_kill or self._chance.random() < 0.4)
        while due or self._count() < until_count:
            (due.pop() if due and self._chance.random() < 0.3 else self._chance.choice(steps))()
            time.sleep(self._chance.uniform(0, 0.2))
            for service in self._services:
                service.check_alive()
        for proxy in self._proxies:
            proxy.share = 0

    def _calm(self) -> None:
        began = time.monotonic()
        hosts = self._owned, self._nova
        for host in hosts:
            host.begin_calm()
        problems = ["not checked yet"]
        at_fault = self._services[0]

        def is_right() -> bool:
            nonlocal at_fault
            for host in hosts:
                problems[:] = host.problems()
                if problems:
                    at_fault = host.service
                    return False
            return True

        try:
            until(is_right, _CALM_SECONDS, pause=0.3)
        except TimeoutError:
            raise RuntimeError(f"{problems}\n{at_fault.agent.log()[-8000:]}") from None
        self._report.settling_seconds.append(time.monotonic() - began)
        if self._owned.mend_all():  # A reservation that a fence hides must be there when that ends.
            self._calm()
        for service in self._services:
            service.check_log()
