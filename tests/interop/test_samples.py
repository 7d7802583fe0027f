"""Checkpoints written by the tools themselves, if they are at hand. test_loading.py has their twins."""

from pathlib import Path

import pytest

from dynquant_hf.nn.surgery import packed_modules
from tests.models import load, reload
from tests.weights import relative_error

SAMPLES = Path(__file__).parents[3] / "shared/checkpoints"
# What rounding to each width costs on these weights. Zero points that are one step off cost far more.
CEILINGS = {2: 0.6, 3: 0.25, 4: 0.125}


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="no samples")
@pytest.mark.parametrize(
    "name", ["awq-4bit", "compressed-tensors-mixed", "dynquant-0.5.3", "gptq-v1-2bit", "gptq-v1-4bit", "gptq-v2-3bit"]
)
def test_sample_is_close_to_its_float_model(name):
    base, modules = reload(SAMPLES / "base"), packed_modules(load(SAMPLES / name))
    assert len(modules) == (2 if "dynquant" in name else 7)
    for key, module in modules.items():
        rescaled = 2 if "awq" in name else 1  # AWQ also moves scales between layers
        assert relative_error(module.dequantize(), base.get_submodule(key).weight) < rescaled * CEILINGS[module.bits]
