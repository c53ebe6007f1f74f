"""Runs NVIDIA's own nvidia-smi on one of the lab's cards, by answering the calls of nvml.c.

So the arguments, the tables and the exit statuses are NVIDIA's, and the card's behaviour is not.
"""

import os
import socket
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path

from lab import paths
from lab.nvidia.cards import MigProfile
from lab.nvidia.mig import Failure, Mig, Status

_ANSWER = struct.Struct("18I64s")
_COMPUTE_SLICES = (1, 2, 3, 4, 7)
"""The size of each of NVML's profiles of compute instances, by its number."""
_PROFILE_IDS = {0: 19, 1: 14, 2: 9, 3: 5, 4: 0, 7: 20, 9: 15}
"""The id that an A100 or an H100 gives each of NVML's kinds of GPU instance."""

Values = tuple[int | str, ...]


def build_library(folder: Path) -> Path:
    source = Path(__file__).with_suffix(".c")
    library = folder / "libnvidia-ml.so.1"
    options = ("-shared", "-fPIC", "-Wall", "-Werror", f"-I{paths.NVIDIA}")
    subprocess.run(("gcc", *options, "-o", library, source), check=True)
    return library


def can_answer(words: Sequence[str]) -> bool:
    """Whether this is about MIG. The other commands need calls that NVIDIA does not document."""
    return words[0] in ("mig", "-mig") or words[0].startswith("--query-gpu=mig")


def run_nvidia_smi(library: Path, mig: Mig, words: Sequence[str]) -> tuple[int, str]:
    """`words` lack -i. The card is named by its index, since an address needs such calls too."""
    words = [*words, "-i", "0"]
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    env = os.environ | {"LD_LIBRARY_PATH": str(library.parent), "NVML_SOCKET": str(theirs.fileno())}
    with ours, theirs:
        program = subprocess.Popen(
            (paths.NVIDIA / "nvidia-smi", *words),
            env=env,
            pass_fds=[theirs.fileno()],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        theirs.close()
        calls = _Calls(mig)
        while question := ours.recv(128):
            ours.send(calls.answer(question.decode()))
    printed = program.communicate()[0]
    return program.returncode, printed


class _Calls:
    """A method for each question. Each takes numbers, and returns numbers and perhaps a text."""

    def __init__(self, mig: Mig) -> None:
        self._mig = mig
        self._card = mig.card

    def answer(self, question: str) -> bytes:
        name, *arguments = question.split()
        status = 0
        try:
            values = getattr(self, name)(*map(int, arguments)) or ()
        except Failure as failure:
            status = failure.status
            values = ()
        numbers = [value for value in values if isinstance(value, int)]
        text = "".join(value for value in values if isinstance(value, str))
        padding = [0] * (16 - len(numbers))
        return _ANSWER.pack(status, len(numbers), *numbers, *padding, text.encode())

    def describe(self, status: int) -> Values:
        return (Status(status).text if status in list(Status) else f"Error {status}",)

    def address(self) -> Values:
        return tuple(int(part, 16) for part in self._card.address.partition(".")[0].split(":"))

    def mode(self) -> Values:
        self._mig.require_support()
        return self._card.mig, self._card.pending

    def set_mode(self, mode: int) -> Values:
        return (0 if self._mig.set_mode(bool(mode)) else Status.IN_USE,)

    def profile(self, kind: int) -> Values:
        if not self._card.mig or kind not in _PROFILE_IDS:
            raise Failure(Status.NOT_SUPPORTED)
        found = self._profile(_PROFILE_IDS[kind])
        return found.id, found.slices, found.total, f"MIG {found.name}"

    def room(self, profile: int) -> Values:
        found = self._profile(profile)
        return (min(len(self._card.free_starts(found)), found.total),)

    def places(self, profile: int) -> Values:
        found = self._profile(profile)
        return tuple(number for start in found.starts for number in (start, found.size))

    def create(self, profile: int, start: int | None = None) -> Values:
        return (self._mig.create(self._profile(profile), start),)

    def destroy(self, instance: int) -> None:
        self._mig.destroy(instance)

    def instances(self, profile: int) -> Values:
        return tuple(n for n, found in self._card.instances.items() if found.profile.id == profile)

    def instance(self, number: int) -> Values:
        found = self._card.instances[number]
        return found.profile.id, found.start, found.profile.size

    def compute_profile(self, instance: int, kind: int) -> Values:
        owner = self._card.instances[instance].profile
        if kind >= len(_COMPUTE_SLICES) or _COMPUTE_SLICES[kind] > owner.slices:
            raise Failure(Status.NOT_SUPPORTED)
        slices = _COMPUTE_SLICES[kind]
        return kind, slices, owner.slices // slices, f"MIG {owner.compute_name(slices)}"

    def compute_room(self, instance: int, kind: int) -> Values:
        return (self._card.instances[instance].spare_slices // _COMPUTE_SLICES[kind],)

    def create_compute(self, instance: int, kind: int) -> Values:
        return (self._mig.create_compute(instance, _COMPUTE_SLICES[kind]),)

    def destroy_compute(self, instance: int, index: int) -> None:
        self._mig.destroy_compute(instance, index)

    def computes(self, instance: int, kind: int) -> Values:
        found = self._card.instances[instance].compute
        return tuple(index for index, slices in found.items() if slices == _COMPUTE_SLICES[kind])

    def compute(self, instance: int, index: int) -> Values:
        slices = self._card.instances[instance].compute[index]
        return _COMPUTE_SLICES.index(slices), index, slices

    def _profile(self, number: int) -> MigProfile:
        return self._mig.profile(str(number))
