"""Keeps the service's memory small."""

import ctypes

_PR_SET_THP_DISABLE = 41
_M_ARENA_MAX = -8


def reduce_footprint() -> None:
    libc = ctypes.CDLL(None)
    # Hypervisors turn huge pages on for their guests. Here they would round heaps up to 2 MiB.
    libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    # glibc gives each thread a heap of its own, which the interpreter's lock makes pointless.
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)
