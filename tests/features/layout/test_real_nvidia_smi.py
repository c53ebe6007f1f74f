"""The lab's stand-in for nvidia-smi agrees with NVIDIA's own program."""

import random
from types import SimpleNamespace

import pytest

from lab.nvidia import nvml, smi
from lab.nvidia.cards import MODELS, Card
from lab.nvidia.mig import Mig
from node_agent.control.programs import Output
from node_agent.features.layout.nvidia_smi import NvidiaSmi
from node_agent.model.pci import PciAddress, PciId

pytestmark = pytest.mark.slow

ADDRESS = "0000:c1:00.0"


def no_fault(name):
    return False


def as_the_agent_reads_it(run):
    def answer(program, *words):
        rest = [str(word) for word in words if str(word) not in ("-i", ADDRESS)]
        return Output(program, *run(rest))

    address, ids = PciAddress.parse(ADDRESS), PciId("10de", "2331")
    gpu = SimpleNamespace(address=address, id=ids, driver="nvidia")
    found = NvidiaSmi(SimpleNamespace(find=lambda name: name, run=answer), gpu).mig
    return found.enabled, found.pending, set(found.profiles), set(found.instances)


def some_command(chance, card):
    profile = chance.choice(card.model.profiles or MODELS["H100"].profiles)
    number = chance.choice([*card.instances, 9])
    owner = card.instances[number].profile if number in card.instances else profile
    create = f"mig -cgi {profile.id}:{chance.choice(profile.starts)}"
    return chance.choice(
        [
            *("-mig 1", "-mig 1", "-mig 0", "mig -lgi", "mig -lci", "mig -cgi 77"),
            *(create, f"{create} -C", f"mig -cgi {profile.id} -C"),
            *(f"mig -dci -gi {number}", f"mig -dgi -gi {number}", f"mig -gi {number} -cci"),
            f"mig -gi {number} -cci {owner.compute_name(1)},{owner.compute_name(1)}",
        ]
    ).split()


@pytest.mark.parametrize(("model", "steps"), [("H100", 250), ("A100", 30), ("T4", 20)])
def test_both_give_the_same_statuses_and_the_same_card(nvml_library, model, steps):
    ours, theirs = Card(ADDRESS, MODELS[model]), Card(ADDRESS, MODELS[model])

    def stand_in(words):
        return smi.answer(ours, words, no_fault)

    def real(words):
        return nvml.run_nvidia_smi(nvml_library, Mig(theirs, no_fault), words)

    chance, statuses = random.Random(1), set()
    for _ in range(steps):
        words = some_command(chance, ours)
        status, printed = real(words)
        assert (stand_in(words)[0], ours) == (status, theirs), (words, printed)
        assert as_the_agent_reads_it(stand_in) == as_the_agent_reads_it(real)
        statuses.add(status)
    assert statuses == {"H100": {0, 2, 6, 19, 23}, "A100": {0}, "T4": {0, 6}}[model]
