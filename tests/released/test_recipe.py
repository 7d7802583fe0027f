"""Recipes that a released version stored beside adapters still rebuild their bases."""

from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from dynquant_hf import DynQuantConfig
from dynquant_hf.kernels.cpu.backend import CpuBackend
from dynquant_hf.plan.recipe import FILE_NAME, VERSION, Recipe
from tests.models import load
from tests.released.write import fingerprint
from tests.weights import relative_error

HERE = Path(__file__).parent


@pytest.mark.filterwarnings("ignore:.*not rounded exactly")  # another processor may break a tie differently
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_recipe_gives_the_same_base(version):
    folder = HERE / f"recipes/v{version}"
    config = DynQuantConfig._from_recipe(Recipe.load(folder / FILE_NAME))
    model = AutoModelForCausalLM.from_pretrained(HERE / "recipes/float", quantization_config=config, device_map="cpu")
    wanted = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    layouts = wanted.config.quantization_config._manifest.modules
    assert model.config.quantization_config._manifest.modules == layouts
    for name in layouts:  # rounding anew with other statistics differs by about 0.1
        assert relative_error(*(each.get_submodule(name).dequantize() for each in (model, wanted))) < 0.02


@pytest.mark.filterwarnings("ignore:.*not rounded exactly")
def test_a_trellis_recipe_gives_the_same_widths_and_rotation():
    """One tie that falls otherwise changes the rest of its row, so only most rows need to be the same."""
    recipe = Recipe.load(HERE / "v2/recipe" / FILE_NAME)
    config = DynQuantConfig._from_recipe(recipe)
    model = AutoModelForCausalLM.from_pretrained(HERE / "recipes/float", quantization_config=config, device_map="cpu")
    expected, found = load_file(HERE / "v2/recipe.expected"), fingerprint(model)
    for name, option in recipe.chosen.items():
        assert model.get_submodule(name).layout == option.layout
        assert (found[name] - expected[name]).abs().median() < 1e-3 * expected[name].std(), name
    assert "trellis" in {option.layout.encoding for option in recipe.chosen.values()}


@pytest.mark.parametrize(("options", "is_repeated"), [({}, False), ({"portable": True}, True)])
def test_a_probe_that_a_recipe_repeats_keeps_exact_gradients(options, is_repeated, monkeypatch):
    """Rounded ones would move half of a stored adapter's base. A sample cannot show it, as processors differ too."""
    rounded = []

    def multiply(backend, grad, weight):
        rounded.append(weight)
        return backend.matmul_transposed(grad, weight)

    monkeypatch.setattr(CpuBackend, "_rounded_transposed", multiply)
    load(HERE / "recipes/float", options=options)
    assert bool(rounded) != is_repeated
