"""Stands in for fmpm, and for the Fabric Manager behind it, whose state is a JSON file.

usage: fmpm.py STATE_FILE ARGUMENT...
It imports only the standard library, so that it starts quickly.
"""

import fcntl
import json
import sys
import time

# The typing module alone would double the time that it takes to start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Json = dict[str, Any]

BAD_PARAMETER, NOT_SUPPORTED, UNINITIALISED, IN_USE = -1, -3, -4, -7
NOT_CONFIGURED, NO_CONNECTION = -8, -9
RESTART_SECONDS = 60
_VERBS = {
    "-l": "get partition list",
    "-a": "activate partition",
    "-d": "deactivate partition",
    "--set-activated-list": "set activated partitions",
    "--get-nvlink-failed-devices": "NVLink failed devices",
    "--list-unsupported-partitions": "list unsupported partitions",
}


def answer(state: "Json", flag: str, value: str, now: float) -> tuple[int, str]:
    """Returns the library's code, and what fmpm prints."""
    state["calls"].append(f"{flag} {value}".strip())
    waiting_since = state["waitingSince"]
    if waiting_since is not None and now > waiting_since + RESTART_SECONDS:
        state["running"] = False
    if not state["running"]:
        return NO_CONNECTION, "Failed to connect to Fabric Manager instance.\n"
    pending = (each for each in state["faults"] if each["flag"] == flag and each["times"])
    fault: Json = next(pending, {})
    if fault:
        fault["times"] -= 1
    code, document = 0, None
    if not fault or fault["takesEffect"]:
        code, document = _carry_out(state, flag, value)
    if fault.get("hang"):
        state["hangs"] = True
    if code := fault.get("code") or code:
        return code, f"Failed to {_VERBS[flag]}. fmReturn: {code}\n"
    text = json.dumps(document, indent=3, sort_keys=True, separators=(",", " : ")) + "\n"
    return 0, fault.get("output") or (text if document else "")


def _carry_out(state: "Json", flag: str, value: str) -> "tuple[int, Json | None]":
    table = _table(state)
    if flag == "--set-activated-list":
        return _set_active(state, [int(each) for each in value.split(",") if each]), None
    if state["waitingSince"] is not None:
        return state["codeWhileWaiting"], None
    if flag in ("-a", "-d"):
        return _switch(state, int(value), on=flag == "-a"), None
    if flag == "-l":
        entries = [_partition(state, number, modules) for number, modules in table.items()]
        head = {"version": 16909068, "numPartitions": len(entries), "maxNumPartitions": 64}
        return 0, head | {"partitionInfo": entries}
    if flag == "--list-unsupported-partitions":
        entries = [
            {"partitionId": int(number), "numGpus": len(modules), "gpuPhysicalIds": modules}
            for number, modules in state["table"].items()
            if int(number) not in table
        ]
        return 0, {"version": 16781832, "numPartitions": len(entries), "partitionInfo": entries}
    entries = [
        {"uuid": "", "pciBusId": state["busIds"][str(module)], "numPorts": 1, "portNum": [0]}
        for module in (state["failedLinks"] if state["busIds"] else ())
    ]
    counts = {"version": 16787644, "numGpus": len(entries), "numSwitches": 0}
    return 0, counts | {"gpuInfo": entries, "switchInfo": []}


def _table(state: "Json") -> dict[int, list[int]]:
    """Boards that give bus ids drop the partitions of a failed GPU."""
    failed = set(state["failedGpus"] if state["busIds"] else ())
    return {int(n): each for n, each in state["table"].items() if failed.isdisjoint(each)}


def _partition(state: "Json", number: int, modules: list[int]) -> "Json":
    links = state["links"] if len(modules) > 1 else 0
    gpus = [
        {
            "physicalId": module,
            "uuid": f"GPU-{module:08x}-0000-0000-0000-000000000000" if state["busIds"] else "",
            "pciBusId": state["busIds"].get(str(module), "00000000:00:00.0"),
            "numNvLinksAvailable": max(links - (module in state["failedLinks"]), 0),
            "maxNumNvLinks": links,
            "nvlinkLineRateMBps": 26562,
        }
        for module in modules
    ]
    active = int(number in state["active"])
    return {"partitionId": number, "isActive": active, "numGpus": len(gpus), "gpuInfo": gpus}


def _switch(state: "Json", number: int, on: bool) -> int:
    if number not in _table(state):
        return BAD_PARAMETER
    if not on:
        if number not in state["active"]:
            return UNINITIALISED
        state["active"].remove(number)
        return 0
    if _overlap(state, [*state["active"], number]):
        return IN_USE
    state["active"].append(number)
    return 0


def _set_active(state: "Json", numbers: list[int]) -> int:
    if state["waitingSince"] is None:
        return NOT_SUPPORTED
    if not _table(state).keys() >= set(numbers) or _overlap(state, numbers):
        return BAD_PARAMETER
    state["active"], state["waitingSince"] = [] if state["emptiesLists"] else numbers, None
    return 0


def _overlap(state: "Json", numbers: list[int]) -> bool:
    modules = [module for number in numbers for module in state["table"][str(number)]]
    return len(modules) != len(set(modules))


def main(path: str, *arguments: str) -> int:
    flag, value, words = "", "", list(arguments)
    while words:  # The last operation wins.
        word = words.pop(0)
        if word in ("--hostname", "--unix-domain-socket"):
            words.pop(0)
        elif word in _VERBS:
            flag, value = word, words.pop(0) if word in ("-a", "-d", "--set-activated-list") else ""
        else:
            print("Invalid argument.", file=sys.stderr)
            return 256 + BAD_PARAMETER
    ids = value.split(",")
    with open(path, "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        state = json.load(file)
        code, text = answer(state, flag, value, time.time())
        hangs = state.pop("hangs", False) or len(ids) != len(set(ids))
        file.seek(0)
        file.write(json.dumps(state))
        file.truncate()
    time.sleep(3600 if hangs else 0)
    sys.stdout.write(text)
    return code % 256


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
