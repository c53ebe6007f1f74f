"""Keeps the service's memory small."""

import ctypes
import gc
from collections.abc import Mapping

_PR_SET_THP_DISABLE = 41
_M_ARENA_MAX = -8
_OLDEST_GENERATION = 2

_LIBC = ctypes.CDLL(None)


def reduce_footprint() -> None:
    # Hypervisors turn huge pages on for their guests. Here they would round heaps up to 2 MiB.
    _LIBC.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    # glibc gives each thread a heap of its own, which the interpreter's lock makes pointless.
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def start_collecting() -> None:
    """Turn the garbage collector on, for all that is allocated from now on.

    A full collection stops every thread, and takes ten times as long if it visits the imports.
    """
    gc.collect()
    gc.freeze()
    if hasattr(_LIBC, "malloc_trim"):
        gc.callbacks.append(_return_free_pages)
    gc.enable()


def _return_free_pages(phase: str, collection: Mapping[str, int]) -> None:
    """By itself, glibc gives the kernel back only the pages at the end of its heap."""
    if phase == "stop" and collection["generation"] == _OLDEST_GENERATION:
        _LIBC.malloc_trim(ctypes.c_size_t(0))
