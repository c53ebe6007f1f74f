"""Maps the board's modules to PCI addresses. A wrong map would link two tenants' GPUs."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from node_agent.features.fabric.model import GPUS_ON_A_BOARD, Board, Listing, ModuleFile
from node_agent.model.errors import BadInput
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.text import listed

UNKNOWN = "ModuleIdsUnknown"
REMEDY = (
    "While the GPUs are on NVIDIA's driver, save `nvidia-smi -q -x` and name it in [fabric] "
    "nvidia_smi_file; or name a JSON map in [fabric] module_map."
)
_FABRIC_MANAGER = "Fabric Manager"


def resolve(
    listing: Listing,
    files: Sequence[ModuleFile],
    remembered: Board,
    gpus: Mapping[PciAddress, PciId],
    held: Collection[int],
) -> tuple[Board, list[str]]:
    """Return the board and notes. Raise if the sources contradict each other or the host.

    `held` are the modules that are in use, and whose addresses therefore cannot change.
    """
    notes = [each.problem for each in files if each.problem]
    sources = [each for each in files if not each.problem]
    if listing.bus_ids:
        sources.insert(0, ModuleFile(_FABRIC_MANAGER, listing.bus_ids))
    for source in sources:
        if mismatch := _mismatch(source, listing, gpus):
            cause = f"The module ids from {source.path} are not this host's: {mismatch}"
            remedy = "Run it on this host." if source.path == _FABRIC_MANAGER else REMEDY
            raise BadInput("ModuleIdsWrong", cause, remedy)
    modules = _merged(sources)
    if remembered.modules:
        modules = _remembered_if_valid(sources, remembered, listing, gpus, held, notes) | modules
    model = next((gpus[each] for each in sorted(modules) if each in gpus), None)
    board = Board(dict(sorted(listing.table.items())), modules, model)
    if not modules:
        cause = " ".join(("The GPUs' module ids are unknown.", *notes))
        raise BadInput(UNKNOWN, cause, REMEDY)
    if board.unplaced:
        notes.append(f"No PCI address is known for module {listed(sorted(board.unplaced), 16)}.")
    return board, notes


def _remembered_if_valid(
    sources: Sequence[ModuleFile],
    remembered: Board,
    listing: Listing,
    gpus: Mapping[PciAddress, PciId],
    held: Collection[int],
    notes: list[str],
) -> dict[PciAddress, int]:
    """Return all the remembered module ids, or none: one wrong entry discredits the rest."""
    ids = dict.fromkeys(remembered.modules, remembered.model) if remembered.model else {}
    memory = ModuleFile("the agent's saved map", remembered.modules, ids)
    in_use = replace(memory, modules={a: n for a, n in memory.modules.items() if n in held})
    if cause := _contradiction([*sources, in_use]):
        remedy = "That partition is in use. Put the earlier ids back until it is not."
        raise BadInput("ModuleIdsWrong", cause, remedy)
    if cause := _contradiction([*sources, memory]):
        notes.append(f"The module ids have changed: {cause}.")
    elif not _mismatch(memory, listing, gpus):
        return dict(memory.modules)
    elif not sources:
        notes.append("The remembered module ids do not fit the GPUs that are here now.")
    return {}


def possibly_on(board: Board | None, gpus: Mapping[PciAddress, PciId]) -> set[PciAddress]:
    """Return the GPUs that may be on the board, without asking Fabric Manager."""
    if board and board.modules.keys() <= gpus.keys():
        return board.modules.keys() | unmapped(board, gpus)
    # A GPU has died, the buses were renumbered, or the board has never been seen.
    counts = Counter(gpus.values())
    known = board.model if board and board.model in counts else None
    return {
        a for a, k in gpus.items() if (k == known if known else counts[k] > GPUS_ON_A_BOARD // 2)
    }


def unmapped(board: Board, gpus: Mapping[PciAddress, PciId]) -> set[PciAddress]:
    """Return the GPUs that may be on the board but have no known module id."""
    if board.table and not board.unplaced:
        return set()
    return {a for a, kind in gpus.items() if a not in board.modules and board.model in (None, kind)}


def _mismatch(source: ModuleFile, listing: Listing, gpus: Mapping[PciAddress, PciId]) -> str | None:
    """Return why a source's module ids cannot be this host's, or None if they fit."""
    here = {address: gpus[address] for address in source.modules if address in gpus}
    absent = sorted(source.modules.keys() - here.keys())
    # A GPU may have died. But if another of its model is not named, the buses were renumbered.
    unnamed = any(a not in here and kind in here.values() for a, kind in gpus.items())
    if absent and (unnamed or not here):
        return f"there is no NVIDIA GPU at {listed(absent)}"
    if other := [a for a, kind in here.items() if source.ids.get(a, kind) != kind]:
        return f"{other[0]} is a {here[other[0]]}, and not a {source.ids[other[0]]}"
    if len(set(here.values())) > 1:
        return "they name GPUs of several models"
    module, count = Counter(source.modules.values()).most_common(1)[0]
    if count > 1:
        return f"{count} GPUs have the module id {module}"
    # Where it gives bus ids, Fabric Manager drops a failed GPU from its table.
    unknown = set(source.modules.values()).difference(*listing.table.values())
    if unknown and not listing.bus_ids:
        return f"no partition has the module {min(unknown)}"
    return None


def _merged(sources: Sequence[ModuleFile]) -> dict[PciAddress, int]:
    if cause := _contradiction(sources):
        raise BadInput("ModuleIdsWrong", cause, "Correct or remove the one that is wrong.")
    return {address: n for source in sources for address, n in source.modules.items()}


def _contradiction(sources: Sequence[ModuleFile]) -> str | None:
    entries = [(each.path, address, n) for each in sources for address, n in each.modules.items()]
    for path, address, module in entries:
        for other_path, other_address, other in entries:
            if (address == other_address) != (module == other):
                return (
                    f"{path} has module {module} at {address}, and {other_path} has module "
                    f"{other} at {other_address}"
                )
    return None
