"""This host's drain, as conditions. It is all that other features use of this one."""

from node_agent.conf.settings import Settings
from node_agent.features.fleet.policy import report
from node_agent.features.fleet.preflight import plan_drain
from node_agent.features.fleet.status import describe_mobility
from node_agent.model.outcome import Verdict
from node_agent.model.snapshot import Snapshot


def judge(settings: Settings, snapshot: Snapshot) -> tuple[Verdict, Verdict]:
    """Plan the drain. Return whether it can work, and which guests need a stop and a start."""
    drain = plan_drain(settings, lambda: snapshot)
    return report.verdict(drain), report.stop_and_start(drain)


def guests_to_move(settings: Settings, snapshot: Snapshot) -> object:
    """Return a value that changes whenever the guests, or what they need, change."""
    return describe_mobility(settings, snapshot).guests
