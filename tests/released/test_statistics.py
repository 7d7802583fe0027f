"""Statistics that a released version stored guide the fit, input by input and layer by layer."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.models import load, reload
from tests.released.write import MODELS

FILE = Path(__file__).parent / "v1/statistics/dynquant_statistics.safetensors"
DOWN = "model.layers.0.mlp.down_proj"


def source(checkpoint):
    family, changes, _ = MODELS["every_width"]
    return checkpoint(family, **changes)


def edited(folder, key, factor):
    with safe_open(FILE, "pt") as file:
        metadata = file.metadata()
    tensors = load_file(FILE)
    save_file(tensors | {key: tensors[key] * factor}, folder / FILE.name, metadata)
    return folder


def test_they_lower_the_loss_that_they_describe(checkpoint):
    tensors, original = load_file(FILE), reload(source(checkpoint))

    def loss(calibration):
        model, total = load(source(checkpoint), options={"calibration": calibration}), 0.0
        for name in [key.removesuffix(".inputs") for key in tensors if key.endswith("_proj.inputs")]:
            error = model.get_submodule(name).dequantize() - original.get_submodule(name).weight.detach()
            total += float(tensors[f"{name}.outputs"] @ error.square() @ tensors[f"{name}.inputs"][0])
        return total

    assert loss(FILE.parent) < 0.5 * loss(None)


def test_a_layer_with_larger_gradients_gets_more_bits(checkpoint, tmp_path):
    def bits(factor):
        options = {"calibration": edited(tmp_path, f"{DOWN}.outputs", factor)}
        return load(source(checkpoint), options=options).get_submodule(DOWN).bits

    assert bits(1e-3) < bits(1) < bits(1e3)


def test_larger_inputs_get_smaller_errors(checkpoint, tmp_path):
    weight = reload(source(checkpoint)).get_submodule(DOWN).weight.detach()
    chosen = torch.arange(weight.shape[1]) % 16 == 0

    def error(folder):
        layer = load(source(checkpoint), options={"calibration": folder, "bits": 4}).get_submodule(DOWN)
        return (layer.dequantize() - weight)[:, chosen].norm()

    assert error(edited(tmp_path, f"{DOWN}.inputs", 1 + 999 * chosen)) < 0.7 * error(FILE.parent)
