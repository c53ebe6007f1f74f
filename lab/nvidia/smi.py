"""A stand-in for nvidia-smi on one card. A test holds its MIG commands to the real program."""

from collections.abc import Callable, Sequence

from lab.nvidia.cards import Card
from lab.nvidia.mig import Failure, Mig, Status

Answer = tuple[int, str]

BAD_ARGUMENT, UNSUPPORTED, NOT_FOUND, IN_USE, OTHER = 2, 3, 6, 19, 255


def answer(card: Card, words: Sequence[str], has_fault: Callable[[str], bool]) -> Answer:
    """`words` are the arguments without -i and its value."""
    match words:
        case ["--query-gpu=mig.mode.current,mig.mode.pending", "--format=csv,noheader"]:
            modes = map(_enabled, (card.mig, card.pending))
            return 0, ", ".join(modes) if card.model.profiles else "[N/A], [N/A]"
        case ["--query-compute-apps=pid,process_name", "--format=csv,noheader"]:
            pids = filter(None, (instance.process for instance in card.instances.values()))
            return 0, "\n".join(f"{pid}, /usr/bin/python3" for pid in pids)
        case ["-q"]:
            return 0, _details(card)
        case ["-mig", mode]:
            return _set_mode(Mig(card, has_fault), mode == "1")
        case ["-r"]:
            if has_fault("in-use"):
                return OTHER, f"GPU 0000{card.address} is currently in use by another process."
            card.mig, card.instances = card.pending, {}
            return 0, f"GPU 0000{card.address} was successfully reset.\nAll done."
        case ["vgpu", "-s", "-v"]:
            return (UNSUPPORTED, "Not Supported") if has_fault("no-list") else (0, _types(card))
        case ["vgpu", "-shm", mode]:
            if card.vgpus or not card.model.can_mix:
                return IN_USE if card.vgpus else UNSUPPORTED, "Unable to set heterogeneous mode"
            card.mixes = mode == "1"
            return 0, f"{_enabled(card.mixes)} vGPU heterogeneous mode"
        case ["mig", *rest]:
            return _mig(card, rest, has_fault)
    return BAD_ARGUMENT, "Invalid combination of input arguments."


def _enabled(on: bool) -> str:
    return "Enabled" if on else "Disabled"


def _details(card: Card) -> str:
    return f"""vGPU Driver Capability
        Heterogenous Multi-vGPU           : Supported
GPU 0000{card.address.upper()}
    GPU Virtualization Mode
        Virtualization Mode               : Host VGPU
        Host VGPU Mode                    : {"SR-IOV" if card.model.on_vfs else "Non SR-IOV"}
        vGPU Heterogeneous Mode           : {"N/A" if card.mig else _enabled(card.mixes)}
    vGPU Device Capability
        Heterogeneous Time-Slice Profiles : Supported
        Heterogeneous Time-Slice Sizes    : {"" if card.model.can_mix else "Not "}Supported"""


def _types(card: Card) -> str:
    blocks = [f"GPU 0000{card.address.upper()}"]
    for kind in card.model.types:
        profile = card.model.profile_of(kind)
        blocks.append(f"""\
    vGPU Type ID                          : {int(kind.id.removeprefix("nvidia-")):#x}
        Name                              : {kind.name}
        GPU Instance Profile ID           : {profile.id if profile else "N/A"}
        Max Instances                     : {kind.max_instances}
        Max Instances Per GI              : {1 if profile else "N/A"}
        FB Memory                         : {kind.framebuffer_mib} MiB""")
    return "\n".join(blocks)


def _set_mode(mig: Mig, on: bool) -> Answer:
    verb, name = "enable" if on else "disable", f"GPU 0000{mig.card.address.upper()}"
    try:
        has_taken_effect = mig.set_mode(on)
    except Failure as failure:
        said = f"Unable to {verb} MIG Mode for {name}: {failure}"
        if failure.status is Status.NOT_SUPPORTED:
            return 0, f"{said}\nTreating as warning and moving on.\nAll done."
        return failure.status, f"{said}\nTerminating early due to previous errors."
    if has_taken_effect:
        return 0, f"{_enabled(on)} MIG Mode for {name}\nAll done."
    warning = f"Warning: MIG mode is in pending {verb} state for {name}"
    return 0, f"{warning}:In use by another client\nAll done."


def _mig(card: Card, words: Sequence[str], has_fault: Callable[[str], bool]) -> Answer:
    if not card.model.profiles:
        return NOT_FOUND, "No MIG-supported devices found."
    if not card.mig:
        return 0, "No MIG-enabled devices found."
    if words[0].startswith("-l"):
        return _listing(card, words[0])
    if words[0] == "-cgi" and has_fault("lies"):
        return 0, "Successfully created"
    try:
        return _change(Mig(card, has_fault), words)
    except Failure as failure:
        return failure.status, f"Failed to change the instances: {failure}"


def _listing(card: Card, flag: str) -> Answer:
    rows, found = [], card.instances.items()
    if flag == "-lgip":
        for each in card.model.profiles:
            counts = f"{len(card.free_starts(each))}/{each.total}"
            rows.append(
                f"|   0  MIG {each.name:<14}{each.id:>2}     {counts}    4.75   No  14  0 |"
            )
            rows.append("|                                                       1     1     1   |")
    elif flag == "-lgipp":
        for each in card.model.profiles:
            word, starts = "Placements" if each.starts[1:] else "Placement ", map(str, each.starts)
            rows.append(
                f"GPU  0 Profile ID {each.id:>2} {word}: {{{','.join(starts)}}}:{each.size}"
            )
    elif flag == "-lgi":
        rows = [
            f"|   0  MIG {e.profile.name:<14}{e.profile.id:>2}  {n:>9} {e.start}:{e.profile.size} |"
            for n, e in found
        ]
    elif flag == "-lci":
        rows = [
            f"|   0  {n:>5}   MIG {e.profile.compute_name(slices):<14} 0    {at}    0:{slices} |"
            for n, e in found
            for at, slices in e.compute.items()
        ]
    return (0, "\n".join(rows)) if rows else (NOT_FOUND, "No GPU instances found: Not Found")


def _change(mig: Mig, words: Sequence[str]) -> Answer:
    instances = mig.card.instances
    if "-gi" in words and int(words[words.index("-gi") + 1]) not in instances:
        return NOT_FOUND, "No GPU instances found: Not Found"
    match words:
        case ["-cgi", wanted, *with_compute]:
            name, _, start = wanted.partition(":")
            profile = mig.profile(name)
            created = mig.create(profile, int(start) if start else None)
            if with_compute:
                mig.create_compute(created, profile.slices)
            return 0, f"Successfully created GPU instance ID {created:>2} on GPU  0"
        case ["-dci", "-gi", number]:
            if not instances[int(number)].compute:
                return NOT_FOUND, "No compute instances found: Not Found"
            for index in list(instances[int(number)].compute):
                mig.destroy_compute(int(number), index)
            return 0, "Successfully destroyed compute instance"
        case ["-dgi", "-gi", number]:
            mig.destroy(int(number))
            return 0, "Successfully destroyed GPU instance"
        case ["-gi", number, "-cci", *names]:
            for name in (names or [instances[int(number)].profile.name])[0].split(","):
                mig.create_compute(int(number), int(name[0]))
            return 0, "Successfully created compute instance"
    return BAD_ARGUMENT, "Invalid combination of input arguments."
