"""Installs the lab's servers under .lab/, unless they are already there."""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from lab import paths

_RIG = paths.PROJECT / "lab/rig"
_KUBERNETES_PACKAGES = ["etcd", "kubernetes-server=1.34", "kubernetes-client=1.34"]


def install_from_conda(prefix: Path, wanted: list[str]) -> None:
    import rattler

    async def install() -> None:
        packages = await rattler.solve(
            ["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(packages, target_prefix=prefix, show_progress=sys.stderr.isatty())

    asyncio.run(install())


def install_kubernetes(prefix: Path) -> None:
    install_from_conda(prefix, _KUBERNETES_PACKAGES)


def build_guest(prefix: Path) -> None:
    as_root = ["sudo"] if os.geteuid() else []
    _run([*as_root, str(_RIG / "build.sh"), str(prefix)], "the guest could not be built")


def install_with_pip(prefix: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
    command = [f"{prefix}/bin/pip", "install", "-r", str(_requirements(prefix))]
    _run(command, f"pip could not install {_requirements(prefix)}")


def _run(command: list[str], failure: str) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout[-3000:]}\nerror: {failure}")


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
        recipe = "".join(each.read_text() for each in (_RIG / "build.sh", _RIG / "driver/labgpu.c"))
        ensure("a guest for QEMU", paths.RIG, recipe, build_guest)


def leave() -> None:
    os._exit(0)  # rattler's threads can crash an interpreter that shuts down in the usual way.


if __name__ == "__main__":
    main()
    leave()
