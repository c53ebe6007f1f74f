"""Runs the service's whole loop for many built hosts in one process, and reports on them.

The first line on standard input starts them. Each is answered with how many are failing.
"""

import logging
import resource
import sys

from node_agent.agent.loop import Watch
from node_agent.conf import loader


def _is_failing(watch: Watch) -> bool:
    value = watch.metrics.registry.get_sample_value
    publishers = ("hypervisor", "placement")
    return not all(value("node_agent_publisher_up", {"publisher": each}) for each in publishers)


def main(configs: list[str]) -> None:
    logging.disable(logging.WARNING)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    watches = [Watch(loader.load(loader.Sources([c], publishes=True)), False) for c in configs]
    print("ready", flush=True)
    for number, _ in enumerate(sys.stdin):
        for watch in watches if number == 0 else ():
            watch.start()
        print(sum(map(_is_failing, watches)), flush=True)


main(sys.argv[1:])
