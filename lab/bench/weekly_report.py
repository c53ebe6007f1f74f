"""`report` on 1,000 hosts, beside `fleet` on the same folder."""

import copy
import json
import random
import subprocess
from collections.abc import Iterator
from pathlib import Path

from lab import fleets, guests, hosts, paths
from lab.agent import Agent
from lab.bench.report import Figure, timed

HOSTS = 1000
_PER_CARD = {"L40S-12Q": 4, "L40S-24Q": 2, "L40S": 1}


def measure(folder: Path) -> Iterator[Figure]:
    _write_fleet(folder)

    def seconds(name: str) -> float:
        command = (str(paths.NODE_AGENT), name, f"--fleet={folder}/fleet", "--format=json")
        return timed(lambda: subprocess.run(command, capture_output=True, check=True))

    runs = [(seconds("report"), seconds("fleet")) for _ in range(5)]
    reporting, counting = map(min, zip(*runs, strict=True))
    name = f"report, {HOSTS:,} hosts"
    yield Figure(
        name,
        f"{reporting:.2f} s",
        f"{counting:.2f} s for fleet",
        "<= 2x",
        reporting <= 2 * counting,
    )


def _write_fleet(folder: Path) -> None:
    """Each host has the status of a real agent with eight cards, and guests of its own."""
    host = hosts.empty_server(folder / "host")
    for index in range(8):
        hosts.add_l40s(host, f"0000:{index + 16:02x}:00.0", vfs=4)
    agent = Agent(folder / "agent", "hv", host.root, None, None)
    agent.set_guests()
    agent.command("sync")
    template = agent.json("status")
    chance = random.Random(0)
    (folder / "fleet").mkdir()
    for number in range(HOSTS):
        kinds = chance.choices(list(_PER_CARD), k=8)
        cards = [(kind, chance.randint(0, _PER_CARD[kind])) for kind in kinds]
        mobility = fleets.sliced_host(f"hv{number}", cards)["status"]["gpu"]["mobility"]
        for guest in mobility["guests"]:
            guest["projectId"] = guests.guest_id(str(chance.randrange(200)))
        document = copy.deepcopy(template)
        document["metadata"]["name"] = f"hv{number}"
        document["status"]["gpu"]["mobility"] = mobility
        (folder / f"fleet/hv{number}.json").write_text(json.dumps(document, indent=2))
