import argparse
import os
import platform
import signal
import sys
import tempfile
from pathlib import Path

from lab.bench import (
    cleaning,
    doctor,
    fabric,
    fence,
    fleet,
    herd,
    idle,
    kubelet,
    large,
    latency,
    layout,
    picker,
    preflight,
    rescan,
    reslice,
    rollout,
    startup,
    weekly_report,
)
from lab.bench.report import Figure
from node_agent.cmd.output import print_table

BENCHMARKS = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        rescan,
        startup,
        doctor,
        large,
        picker,
        fabric,
        kubelet,
        latency,
        fence,
        layout,
        cleaning,
        preflight,
        rollout,
        reslice,
        weekly_report,
        idle,
        fleet,
        herd,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run bench")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}")
    are_met = True
    for name in names:
        print(f"\n==> {name}: {BENCHMARKS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory(prefix="node-agent-bench-") as folder:
            figures: list[Figure] = list(BENCHMARKS[name].measure(Path(folder)))
        print_table(
            ("FIGURE", "MEASURED", "BASELINE", "GOAL", "MET"),
            ((f.name, f.measured, f.baseline, f.goal, "yes" if f.met else "NO") for f in figures),
        )
        are_met &= all(figure.met for figure in figures)
    return int(not are_met)


sys.exit(main())
