"""Keeps the service's memory small."""

import ctypes

_PR_SET_THP_DISABLE = 41


def decline_huge_pages() -> None:
    """Hypervisors turn them on for their guests. Here they would round each heap up to 2 MiB."""
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
