"""Runs the service's whole loop for many built hosts in one process, and reports on them.

The first line on standard input starts them. Each is answered with how many are failing.
"""

import logging
import os
import resource
import sys

from lab.agent import in_process
from node_agent.agent.agent import Agent
from node_agent.agent.loop import ReconcileLoop


def _is_failing(agent: Agent) -> bool:
    value = agent.metrics.registry.get_sample_value
    publishers = ("placement", "hypervisor")[: 1 + agent.settings.kubernetes.enabled]
    return not all(value("node_agent_publisher_up", {"publisher": each}) for each in publishers)


def main(configs: list[str]) -> None:
    logging.disable(logging.WARNING)
    os.nice(10)  # Real hosts take no processor time from the servers.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    agents = [in_process(each, dry_run=False, publishes=True) for each in configs]
    loops = list(map(ReconcileLoop, agents))
    print("ready", flush=True)
    for number, _ in enumerate(sys.stdin):
        for loop in loops if number == 0 else ():
            loop.start()
        print(sum(map(_is_failing, agents)), flush=True)


main(sys.argv[1:])
