"""What nvidia-smi prints and does for one card."""

from collections.abc import Callable, Sequence

from lab.nvidia.cards import Card, Instance, MigProfile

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
            return _set_mode(card, mode == "1", has_fault("in-use"))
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
        case ["mig", *rest] if card.mig:
            return _listing(card, rest[0]) if rest[0][:2] == "-l" else _mig(card, rest, has_fault)
        case ["mig", *_]:
            return NOT_FOUND, "No MIG-enabled devices found."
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


def _set_mode(card: Card, on: bool, is_open: bool) -> Answer:
    if not card.model.profiles:
        return UNSUPPORTED, f"Unable to enable MIG Mode for GPU 0000{card.address}: Not Supported"
    if card.vfs or card.instances:
        return IN_USE, f"Unable to change MIG Mode for GPU 0000{card.address}: In use"
    card.pending = on
    if card.mig != on and (card.model.needs_reset or is_open):
        warning = f"Warning: MIG mode is in pending enable state for GPU 0000{card.address}"
        return 0, f"{warning}:In use by another client\nAll done."
    card.mig = on
    return 0, f"{_enabled(on)} MIG Mode for GPU 0000{card.address}\nAll done."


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
            f"|   0  {n:>5}   MIG {_compute_name(e.profile, slices):<14} 0    {at}    0:{slices} |"
            for n, e in found
            for at, slices in enumerate(e.compute)
        ]
    return (0, "\n".join(rows)) if rows else (NOT_FOUND, "No GPU instances found: Not Found")


def _compute_name(profile: MigProfile, slices: int) -> str:
    return profile.name if slices == int(profile.name[0]) else f"{slices}c.{profile.name}"


def _mig(card: Card, words: Sequence[str], has_fault: Callable[[str], bool]) -> Answer:
    match words:
        case ["-cgi", wanted, *compute]:
            if ":" in wanted and has_fault("no-starts"):
                return BAD_ARGUMENT, "Failed to create GPU instances: Invalid Argument"
            return (
                (0, "Successfully created")
                if has_fault("lies")
                else _create(card, wanted, bool(compute))
            )
        case ["-dci", "-gi", number] if card.instances[int(number)].process:
            return IN_USE, "Unable to destroy compute instance: In use by another client"
        case ["-dci", "-gi", number]:
            had, card.instances[int(number)].compute = card.instances[int(number)].compute, []
            return (
                (0, "Successfully destroyed") if had else (NOT_FOUND, "No compute instances found")
            )
        case ["-dgi", "-gi", number]:
            instance = card.instances[int(number)]
            carried = (card.model.profile_of(each) for each in card.vgpus.values())
            if instance.compute or instance.profile in carried:
                return IN_USE, "Unable to destroy GPU instance: In use by another client"
            del card.instances[int(number)]
            return 0, "Successfully destroyed GPU instance"
        case ["-gi", number, "-cci", *names]:
            instance = card.instances[int(number)]
            instance.compute += (
                int(n[0]) for n in (names or [instance.profile.name])[0].split(",")
            )
            return 0, "Successfully created compute instance"
    return BAD_ARGUMENT, "Invalid combination of input arguments."


def _create(card: Card, wanted: str, with_compute: bool) -> Answer:
    """Without a start, the driver fills the card from its far end."""
    name, _, start = wanted.partition(":")
    profile = next(each for each in card.model.profiles if name in (str(each.id), each.name))
    starts = [at for at in card.free_starts(profile) if start in ("", str(at))]
    if not starts:
        return OTHER, "Failed to create GPU instances: Insufficient Resources"
    number = max(card.instances, default=0) + 1
    card.instances[number] = Instance(profile, starts[-1], [int(profile.name[0])] * with_compute)
    return (
        0,
        f"Successfully created GPU instance ID {number} on GPU  0 using profile MIG {profile.name}",
    )
