import argparse
import logging
import subprocess
import sys

from lab import paths

FINDINGS = paths.PROJECT / "tests/data/fuzz"


def _fuzz(name: str, seconds: int) -> None:
    """libFuzzer takes the process over, so each target gets one."""
    import atheris

    with atheris.instrument_imports(include=["node_agent"]):
        from lab.fuzz.targets import TARGETS

    logging.disable()
    corpus = paths.LAB / "fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(TARGETS[name].seeds()):
        (corpus / f"seed{index}").write_bytes(seed)
    flags = (f"-max_total_time={seconds}", "-timeout=10", f"-artifact_prefix={FINDINGS}/{name}.")
    atheris.Setup([name, str(corpus), *flags, "-print_final_stats=1"], TARGETS[name].run)
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run fuzz")
    parser.add_argument("names", nargs="*", metavar="NAME", help="a parser; all by default")
    parser.add_argument("--seconds", type=int, default=60, metavar="N", help="for each")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        _fuzz(arguments.names[0], arguments.seconds)
    from lab.fuzz.targets import TARGETS

    if unknown := set(arguments.names) - TARGETS.keys():
        parser.error(f"there is no parser {min(unknown)}; choose from {', '.join(TARGETS)}")
    FINDINGS.mkdir(exist_ok=True)
    failed = False
    for name in arguments.names or TARGETS:
        command = [
            sys.executable,
            "-m",
            "lab.fuzz",
            "--here",
            f"--seconds={arguments.seconds}",
            name,
        ]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        lines = done.stdout.decode(errors="replace").splitlines()
        runs = next((line.split()[-1] for line in lines if "executed_units" in line), "?")
        print(f"{name}: {runs} inputs, {'FAILED' if done.returncode else 'no finding'}", flush=True)
        if done.returncode:
            failed = True
            print(*(line[:200] for line in lines[-40:] if not line.startswith("#")), sep="\n")
    return int(failed)


sys.exit(main())
