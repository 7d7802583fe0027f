"""The parity, trellis and fit suites again, on the instruction sets that the CPU backend passes over."""

import pytest

from tests.kernels.test_cpu import BACKEND, ISAS, on_isa
from tests.kernels.test_fit import *  # noqa: F403
from tests.kernels.test_parity import *  # noqa: F403
from tests.kernels.test_trellis import *  # noqa: F403


@pytest.fixture(scope="module", params=[isa for isa in ISAS if isa != BACKEND.isa])
def target(request):
    yield from on_isa(request.param)
