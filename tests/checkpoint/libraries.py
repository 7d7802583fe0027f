"""Rounding with compressed-tensors itself. Its observers live in another package, so the ranges are taken here."""

import torch
from compressed_tensors.compressors import ModelCompressor, decompress_module
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams

from tests.checkpoint.rounding import tiles


@torch.no_grad()
def compress(model, preset):
    """Rounds the linear layers in place, and returns the `quantization_config`."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    args = scheme.weights
    tile = (None, None) if args.strategy == "tensor" else args.block_structure or (1, args.group_size)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            tops = torch.stack([module.weight[place].abs().max() for _, place in tiles(module.weight, tile)[1]])
            tops = tops.view_as(module.weight_scale)
            module.weight_scale.copy_(calculate_qparams(-tops, tops, args)[0])
            if hasattr(module, "input_scale"):
                module.input_scale.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor.quantization_config.model_dump(mode="json")


def decompress(model):
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            decompress_module(module)
    return model
