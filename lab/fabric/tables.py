"""The default partition tables of NVIDIA's Fabric Manager user guide, as module ids by id."""


def _span(first: int, last: int) -> list[int]:
    return list(range(first, last + 1))


def _in_groups(gpus: int, size: int) -> list[list[int]]:
    return [_span(first, first + size - 1) for first in range(1, gpus + 1, size)]


H200 = dict(
    enumerate([_span(1, 8), *_in_groups(8, 4), [1, 3], [2, 4], [5, 7], [6, 8], *_in_groups(8, 1)])
)
B200 = dict(enumerate((each for size in (8, 4, 2, 1) for each in _in_groups(8, size)), 1))
A100 = dict(
    enumerate(
        [
            _span(1, 16),
            *_in_groups(16, 8),
            *(_span(a, a + 3) + _span(b, b + 3) for a, b in ((1, 9), (5, 13), (1, 13), (5, 9))),
            *(each for size in (4, 2, 1) for each in _in_groups(16, size)),
        ]
    )
)
"""Two baseboards. The sets of 8 overlap without nesting."""
