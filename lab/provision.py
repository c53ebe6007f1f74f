"""Installs the lab's servers under .lab/, unless they are already there."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from lab import paths

PYTHON = "3.13.16"
"""The package's own."""
PINS = paths.PROJECT / "deploy/requirements.txt"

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


def install_runtime(prefix: Path) -> None:
    install_from_conda(prefix, [f"python={PYTHON}", "pip"])
    # Not from pip's cache: the binding is compiled for this machine's libvirt.
    options = ("--no-deps", "--no-compile", "--no-cache-dir", "-r", str(PINS))
    _run(
        [f"{prefix}/bin/python", "-Im", "pip", "install", *options], f"pip could not install {PINS}"
    )


def build_guest(prefix: Path) -> None:
    as_root = ["sudo"] if os.geteuid() else []
    _run([*as_root, str(_RIG / "build.sh"), str(prefix)], "the guest could not be built")


def install_with_pip(prefix: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
    _install_requirements(prefix)


def install_nova(prefix: Path) -> None:
    """Install Nova with a Python of its own, so that the same files also run in the guest."""
    install_from_conda(prefix, [f"python={PYTHON}", "pip"])
    _install_requirements(prefix)
    with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
        image = Path(scratch, "image")
        _run(["mkfs.erofs", "--quiet", "-x-1", str(image), str(prefix)], "mkfs.erofs failed")
        image.rename(paths.NOVA_IMAGE)


def install_old_nova(prefix: Path) -> None:
    install_from_conda(prefix, ["python=3.11", "pip"])  # The newest on which it runs.
    _install_requirements(prefix)


def _install_requirements(prefix: Path) -> None:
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
    sys.stderr.write(f"==> Installing {what} into {prefix.relative_to(paths.PROJECT)}\n")
    shutil.rmtree(prefix, ignore_errors=True)
    install(prefix)
    stamp.write_text(wanted)


def ensure_runtime() -> None:
    recipe = PYTHON + PINS.read_text()
    ensure("Python and the pinned libraries", paths.RUNTIME, recipe, install_runtime)


def main() -> None:
    def from_pip(what: str, prefix: Path) -> Callable[[], None]:
        return partial(ensure, what, prefix, _requirements(prefix).read_text(), install_with_pip)

    def from_conda(what: str, prefix: Path, wanted: str) -> Callable[[], None]:
        install = partial(install_from_conda, wanted=wanted.split())
        return partial(ensure, what, prefix, wanted, install)

    recipe = " ".join(_KUBERNETES_PACKAGES)
    jobs: list[Callable[[], None]] = [
        from_pip("Placement and Keystone", paths.OPENSTACK),
        from_pip("Placement 2024.1", paths.OLD_PLACEMENT),
        partial(ensure, "etcd and Kubernetes", paths.KUBERNETES, recipe, install_kubernetes),
        from_conda("Helm", paths.HELM, "kubernetes-helm=4"),
    ]
    buildah = from_conda("buildah", paths.BUILDAH, "buildah=1.43")
    if "--image" in sys.argv:
        jobs = [buildah]
    if "--system" in sys.argv or "--cloud" in sys.argv:
        guest = "".join(each.read_text() for each in (_RIG / "build.sh", _RIG / "driver/labgpu.c"))
        nova = PYTHON + _requirements(paths.NOVA).read_text()
        jobs = [
            partial(ensure, "a guest for QEMU", paths.RIG, guest, build_guest),
            partial(
                ensure, "Nova, Glance, Neutron and their client", paths.NOVA, nova, install_nova
            ),
            from_conda("MySQL and RabbitMQ", paths.BACKENDS, "mysql-server=9 rabbitmq-server=4"),
            ensure_runtime,
            from_pip("Ansible", paths.ANSIBLE),
            *jobs,
        ]
    if "--cloud" in sys.argv:
        old_nova = _requirements(paths.OLD_NOVA).read_text()
        jobs += [
            buildah,
            partial(ensure, "Nova 2024.1", paths.OLD_NOVA, old_nova, install_old_nova),
        ]
    # Each keeps one core busy at most.
    with ThreadPoolExecutor(2) as pool:
        for job in [pool.submit(each) for each in jobs]:
            job.result()


def leave() -> None:
    os._exit(0)  # rattler's threads can crash an interpreter that shuts down in the usual way.


if __name__ == "__main__":
    main()
    leave()
