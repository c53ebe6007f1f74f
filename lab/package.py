"""Packs the agent, its libraries and its own Python as a systemd-sysext image or an archive."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lab import paths, provision
from lab.provision import PINS, PYTHON
from node_agent import __version__

NAME = "node-agent"

_HOME = f"usr/lib/{NAME}"
_LIBRARY = "lib/python" + PYTHON.rpartition(".")[0]
_SOURCES = (
    "LICENSE",
    "README.md",
    "pyproject.toml",
    "setup.cfg",
    "setup.py",
    "etc",
    "systemd",
    "node_agent",
)
_UNNEEDED = (
    *(
        "include",
        "share",
        "man",
        "conda-meta",
        "compiler_compat",
        "etc",
        "ssl",
        "*-linux-gnu",
        "stamp",
    ),
    *(f"lib/{each}" for each in ("*.a", "libpython*", "pkgconfig", "cmake", "terminfo", "icu")),
    *(
        f"lib/{each}*"
        for each in ("tcl", "tk", "itcl", "tdbc", "thread", "sqlite", "libtcl", "libtk")
    ),
    *(
        f"{_LIBRARY}/{each}"
        for each in ("ensurepip", "idlelib", "tkinter", "turtledemo", "config-*")
    ),
    *(
        f"{_LIBRARY}/site-packages/{each}"
        for each in ("pip", "pip-*", "*/tests", "*/direct_url.json")
    ),
)
# The bundled OpenSSL would look for its authorities where it was unpacked.
_LAUNCHER = """#!/bin/sh
export SSL_CERT_DIR="${{SSL_CERT_DIR:-/etc/ssl/certs}}" OPENSSL_CONF="${{OPENSSL_CONF:-/dev/null}}"
exec {home}/bin/python -I -m node_agent "$@"
"""
# The archive can be unpacked anywhere, and its command is reached through a link.
_BESIDE_LAUNCHER = f'"$(dirname "$(readlink -f "$0")")"/../lib/{NAME}'
_ARCHITECTURES = {"x86_64": "x86-64", "aarch64": "arm64"}


def build(target: Path) -> None:
    """The target's name says which of the two it is."""
    provision.ensure_runtime()
    is_image = target.suffix == ".raw"
    with tempfile.TemporaryDirectory(prefix="node-agent-package-") as scratch:
        tree = Path(scratch, "tree")
        _lay_out_runtime(tree / _HOME, Path(scratch, "source"))
        _lay_out_system(tree, f"/{_HOME}" if is_image else _BESIDE_LAUNCHER)
        target.parent.mkdir(parents=True, exist_ok=True)
        image = Path(scratch, "image")
        if is_image:
            _run("mkfs.erofs", "--quiet", "-zlz4", "--all-root", "-x-1", "-T0", image, tree)
        else:
            _run("tar", "--owner=0", "--group=0", "-C", tree / "usr", "-czf", image, ".")
        shutil.move(image, target)


def repin() -> None:
    """The newest releases that setup.cfg allows."""
    with tempfile.TemporaryDirectory() as scratch:
        prefix = Path(scratch, "python")
        provision.install_from_conda(prefix, [f"python={PYTHON}", "pip"])
        pip = (prefix / "bin/python", "-m", "pip")
        _run(*pip, "install", f"{_copy_sources(Path(scratch, 'source'))}[libvirt,kubelet]")
        frozen = _run(
            *pip, "list", "--format=freeze", "--exclude=pip", "--exclude=hypervisor-node-agent"
        )
    PINS.write_text(f"# What the images hold. `./run package --repin` writes it.\n{frozen}")


def _copy_sources(folder: Path) -> Path:
    folder.mkdir()
    _run("cp", "-r", *(paths.PROJECT / name for name in _SOURCES), folder)
    return folder


def _lay_out_runtime(home: Path, source: Path) -> None:
    shutil.copytree(
        paths.RUNTIME, home, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
    )
    python = (home / "bin/python").resolve()
    _run(python, "-Bm", "pip", "install", "--no-deps", "--no-compile", _copy_sources(source))
    _run(python, "-Bm", "pip", "check")
    programs = (each for each in (home / "bin").iterdir() if each.resolve() != python)
    for path in [*programs, *(found for pattern in _UNNEEDED for found in home.glob(pattern))]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    # /usr is read-only, so what is not compiled now would be compiled at every start.
    options = ("-qqf", "-j0", "--invalidation-mode=unchecked-hash", f"-s{home}", f"-p/{_HOME}")
    _run(python, "-Bm", "compileall", *options, home / _LIBRARY)
    sample = paths.PROJECT / "etc/node-agent.conf.sample"
    _run(python, "-IBm", "node_agent", "--config-file", sample, "generate", "alerts")
    modules = "libvirt, node_agent.serve.daemon, node_agent.features.kubelet.plugins"
    _run(python, "-IBc", f"import {modules}")


def _lay_out_system(tree: Path, home: str) -> None:
    units, shared = paths.PROJECT / "systemd", tree / "usr/share/hypervisor-node-agent"
    shutil.copytree(units, shared, ignore=shutil.ignore_patterns(f"{NAME}.service"))
    for name in ("etc/node-agent.conf.sample", "LICENSE"):
        shutil.copy(paths.PROJECT / name, shared)
    completion = paths.PROJECT / "etc/bash-completion" / NAME
    architecture = _ARCHITECTURES[platform.machine()]
    release = f"ID=_any\nARCHITECTURE={architecture}\nSYSEXT_VERSION_ID={__version__}\n"
    for name, text in {
        f"usr/bin/{NAME}": _LAUNCHER.format(home=home),
        f"usr/lib/systemd/system/{NAME}.service": (units / f"{NAME}.service").read_text(),
        f"usr/share/bash-completion/completions/{NAME}": completion.read_text(),
        f"usr/lib/extension-release.d/extension-release.{NAME}": release,
    }.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text)
    (tree / f"usr/bin/{NAME}").chmod(0o755)
    # The image's folders lie over the host's own, and so set their modes.
    _run("chmod", "-R", "u=rwX,go=rX", tree)


def _run(*command: str | Path) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(
        command, capture_output=True, text=True, env=env | {"PYTHONNOUSERSITE": "1"}, cwd="/"
    )
    if done.returncode:
        sys.exit(f"{(done.stdout + done.stderr)[-3000:]}\nerror: {command[0]} failed")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run package", description=__doc__)
    parser.add_argument("--output", metavar="DIR", help="where it goes; dist/ by default")
    parser.add_argument("--tar", action="store_true", help="build the Ansible role's archive")
    parser.add_argument("--repin", action="store_true", help="first renew deploy/requirements.txt")
    arguments = parser.parse_args()
    if arguments.repin:
        repin()
    folder = paths.PROJECT / "dist"
    if arguments.output:
        folder = Path(os.environ.get("CALLER_DIR", ""), arguments.output)
    build(target := folder / f"{NAME}.{'tar.gz' if arguments.tar else 'raw'}")
    print(f"{target} ({target.stat().st_size >> 20} MiB)", flush=True)


if __name__ == "__main__":
    main()
    provision.leave()
