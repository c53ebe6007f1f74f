"""Where the lab keeps its programs."""

import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
TEST_DATA = PROJECT / "tests/data"
LAB = PROJECT / ".lab"
KUBERNETES = LAB / "kubernetes"
CONTAINERD = LAB / "containerd"
HELM = LAB / "helm"
OPENSTACK = LAB / "openstack"
OLD_PLACEMENT = LAB / "old-placement"
PROMETHEUS = LAB / "prometheus/usr"
RIG = LAB / "rig"
NVIDIA = RIG / "nvidia"
RUNTIME = LAB / "runtime"
NOVA = LAB / "nova"
OLD_NOVA = LAB / "old-nova"
NOVA_IMAGE = NOVA / "nova.erofs"
BACKENDS = LAB / "backends"
ANSIBLE = LAB / "ansible"
BUILDAH = LAB / "buildah"
SHARED = PROJECT.parent / "shared"
"""Other people's recordings and schemas. It may be absent."""

NODE_AGENT = Path(sys.executable).with_name("node-agent")


def program(prefix: Path, name: str) -> str:
    path = prefix / "bin" / name
    if not path.exists():
        raise RuntimeError(f"{path} is missing. `./run test` and `./run demo` install it.")
    return str(path)
