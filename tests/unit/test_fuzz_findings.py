"""Inputs that once crashed a parser, and the seeds from which `./run fuzz` starts."""

from pathlib import Path

import pytest

from lab.fuzz.targets import TARGETS

FINDINGS = Path(__file__).parent.parent / "data/fuzz"


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_raises_nothing_that_its_caller_does_not_handle(name):
    inputs = [*TARGETS[name].seeds(), *(path.read_bytes() for path in FINDINGS.glob(f"{name}.*"))]
    assert inputs
    for data in inputs:
        TARGETS[name].run(data)
