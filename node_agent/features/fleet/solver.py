"""Solves an integer program with HiGHS, in a process that lasts only for that.

The library takes a third as much memory as the whole service, and few drains need it.
"""

import logging
import math
import subprocess
import sys

import msgspec

from node_agent.features.fleet.policy.program import Program, Solution
from node_agent.model.text import one_line

LOG = logging.getLogger(__name__)

# The nodes are the limit that counts, so that a fleet gets the same answer on any machine.
_MOST_NODES = 20_000
_MOST_SECONDS = 20


def solve(program: Program) -> Solution:
    """Return an empty solution if the solver fails. The caller then has its own best plan."""
    try:
        done = subprocess.run(
            [sys.executable, "-m", __name__],
            input=msgspec.json.encode(program),
            capture_output=True,
            cwd="/",
            env={"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": ":".join(filter(None, sys.path))},
            timeout=2 * _MOST_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        LOG.warning("The solver has failed: %s", error)
        return Solution()
    if done.returncode:
        said = one_line(done.stderr[-300:].decode(errors="replace"))
        LOG.warning("The solver has ended with status %d: %s", done.returncode, said)
        return Solution()
    return msgspec.json.decode(done.stdout, type=Solution)


def solve_here(program: Program) -> Solution:
    import highspy

    highs = highspy.Highs()
    count = len(program.bounds)
    highs.silent()
    highs.setOptionValue("threads", 1)
    highs.setOptionValue("mip_rel_gap", 0.0)
    highs.setOptionValue("mip_max_nodes", _MOST_NODES)
    highs.setOptionValue("time_limit", float(_MOST_SECONDS))
    highs.addVars(count, [0] * count, program.bounds)
    highs.changeColsCost(count, range(count), program.costs)
    highs.changeColsIntegrality(count, range(count), [highspy.HighsVarType.kInteger] * count)
    for terms, least, most in program.rows:
        columns, factors = [each[0] for each in terms], [each[1] for each in terms]
        highs.addRow(-math.inf if least is None else least, most, len(terms), columns, factors)
    highs.run()
    ends = highspy.HighsModelStatus
    proven = highs.getModelStatus() in (ends.kOptimal, ends.kInfeasible)
    if highs.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
        return Solution(None, proven)
    return Solution([round(each) for each in highs.getSolution().col_value], proven)


if __name__ == "__main__":
    given = msgspec.json.decode(sys.stdin.buffer.read(), type=Program)
    sys.stdout.buffer.write(msgspec.json.encode(solve_here(given)))
