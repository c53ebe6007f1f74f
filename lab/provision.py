"""Installs the lab's servers under .lab/, unless they are already there."""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from lab import paths

_KUBERNETES_PACKAGES = ["etcd", "kubernetes-server=1.34", "kubernetes-client=1.34"]


def install_kubernetes(prefix: Path) -> None:
    import rattler

    async def install() -> None:
        packages = await rattler.solve(
            ["conda-forge"], _KUBERNETES_PACKAGES, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(packages, target_prefix=prefix, show_progress=sys.stderr.isatty())

    asyncio.run(install())


def install_with_pip(prefix: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
    command = [f"{prefix}/bin/pip", "install", "-r", str(_requirements(prefix))]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout[-3000:]}\nerror: pip could not install {_requirements(prefix)}")


def _requirements(prefix: Path) -> Path:
    return paths.PROJECT / "lab/requirements" / f"{prefix.name}.txt"


def ensure(what: str, prefix: Path, recipe: str, install: Callable[[Path], None]) -> None:
    stamp, wanted = prefix / "stamp", f"{prefix}\n{sys.version}\n{recipe}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"==> Installing {what} into {prefix.relative_to(paths.PROJECT)}", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    install(prefix)
    stamp.write_text(wanted)


def main() -> None:
    recipe = _requirements(paths.OPENSTACK).read_text()
    ensure("Placement and Keystone", paths.OPENSTACK, recipe, install_with_pip)
    recipe = " ".join(_KUBERNETES_PACKAGES)
    ensure("etcd, kube-apiserver and kubectl", paths.KUBERNETES, recipe, install_kubernetes)
    if "--system" in sys.argv:
        recipe = _requirements(paths.NOVA).read_text()
        ensure("Nova and the openstack client", paths.NOVA, recipe, install_with_pip)


if __name__ == "__main__":
    main()
    os._exit(0)  # rattler's threads can crash an interpreter that shuts down in the usual way.
