"""Applying a layout to 8 cards of 32 VFs, and a run that has nothing to do."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from lab import hosts, paths
from lab.agent import Agent
from lab.bench.report import Figure, ms, timed
from lab.nvidia.driver import Driver

CARDS, APPLY_ROUNDS, IDLE_ROUNDS = 8, 3, 15

# The stand-ins share the cores, and the cards wait for them side by side, so their time cannot be
# subtracted from the clock's. What is left without them is the agent's own processor time.
_OWN_TIME = """
import sys, time
from node_agent.service import script
status = script()
print(time.process_time(), file=sys.stderr)
sys.exit(status)
"""


def measure(folder: Path) -> Iterator[Figure]:
    file = folder / "layout.yaml"
    file.write_text("{version: 1, layouts: {all: [{vgpu: {L40S-1Q: 32}}]}}")
    with Driver(hosts.empty_server(folder / "host")) as driver:
        for number in range(CARDS):
            driver.add(f"0000:{0x10 + 0x10 * number:02x}:00.0", "L40S")
        agent = Agent(folder / "agent", "hv", driver.host.root, None, None)
        agent.configure(layout={"file": file, **driver.options})
        agent.set_guests()
        arguments = ("--config-file", str(agent.config))
        own: list[float] = []

        def apply() -> None:
            command = (sys.executable, "-c", _OWN_TIME, *arguments, "layout", "apply")
            done = subprocess.run(command, check=True, capture_output=True, text=True)
            own.append(float(done.stderr.split()[-1]))

        whole = []
        for _ in range(APPLY_ROUNDS):
            driver.reboot()
            whole.append(timed(apply))
            driver.settle()
            if sum(len(card.vgpus) for card in driver.cards.values()) != CARDS * 32:
                raise RuntimeError("the layout was not applied")
        yield Figure(
            "a layout on 8 cards of 32 VFs, the agent's own time",
            ms(statistics.median(own)),
            f"{ms(statistics.median(whole))} with the stand-ins",
            "2 s",
            statistics.median(own) < 2,
        )

        def run(*command: str) -> float:
            words = (str(paths.NODE_AGENT), *arguments, *command)
            return timed(lambda: subprocess.run(words, check=True, capture_output=True))

        pairs = [(run("layout", "apply"), run("discover")) for _ in range(IDLE_ROUNDS)]
    idle, discover = map(statistics.median, zip(*pairs, strict=True))
    yield Figure(
        "layout apply with nothing to do",
        f"{ms(idle)}, {idle / discover:.2f} times",
        f"{ms(discover)} for discover",
        "1.5 times",
        idle <= 1.5 * discover,
    )
