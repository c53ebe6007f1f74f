"""Inputs that once crashed a parser, and the seeds from which `./run fuzz` starts."""

import pytest

from lab import paths
from lab.fuzz.targets import TARGETS

FINDINGS = paths.TEST_DATA / "fuzz"


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_raises_nothing_that_its_caller_does_not_handle(name):
    inputs = [*TARGETS[name].seeds(), *(path.read_bytes() for path in FINDINGS.glob(f"{name}.*"))]
    assert inputs
    for data in inputs:
        TARGETS[name].run(data)
