"""The decode step's parity suite again, on the instruction sets that the CPU backend passes over."""

import pytest

from tests.kernels.test_cpu import BACKEND, ISAS, on_isa
from tests.kernels.test_step import *  # noqa: F403


@pytest.fixture(scope="module", params=[isa for isa in ISAS if isa != BACKEND.isa])
def device(request):
    for target in on_isa(request.param):
        yield target.device
