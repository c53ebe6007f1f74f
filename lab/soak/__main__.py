import argparse
import signal
import statistics
import sys
import tempfile
from pathlib import Path

from lab.cloud import running_cloud
from lab.soak.trial import Trial


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run soak")
    parser.add_argument("--faults", type=int, default=1200, metavar="N", help="at least 10")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="node-agent-soak-") as folder,
        running_cloud(Path(folder)) as cloud,
    ):
        report = Trial(cloud, Path(folder), arguments.seed).run(max(arguments.faults, 10))
    kinds = ", ".join(f"{count} {kind}" for kind, count in report.faults.most_common())
    print(f"{report.faults.total()} faults ({kinds}), and {report.racing_writes} racing writes.")
    print("Meanwhile:", ", ".join(f"{count} {kind}" for kind, count in report.work.most_common()))
    times = report.settling_seconds
    print(
        f"It came right {len(times)} times of {len(times)}: in {statistics.median(times):.1f} s "
        f"in the median, and {max(times):.1f} s at most."
    )
    for host, samples in report.usage.items():
        print(f"The first process of {host} after each storm (MiB, threads, descriptors):")
        print(*map(tuple, samples))
    print(*report.growth, sep="\n")
    return int(bool(report.growth))


sys.exit(main())
