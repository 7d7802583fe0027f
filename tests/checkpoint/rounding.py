"""Our own writers of FP8, MXFP4 and the formats of bitsandbytes, which share no code with the readers.

A writer takes a float weight, and gives its stored tensors, by the endings of their names, and what they stand for.
"""

import itertools
import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.interop.writers import edit_config

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# bitsandbytes stores its tables with each weight, so any will do. These are close to NF4 and to its 8-bit table.
NORMAL = torch.distributions.Normal(0, 1).icdf(torch.linspace(0.03, 0.97, 16))
NORMAL, FINE = NORMAL / NORMAL.max(), torch.linspace(-1, 1, 256) ** 3
LAYERS = r"(_proj|\.w[123]|\.c_\w+|_linear)(\.weight)?$"


def nearest(values, table):
    return (values[..., None] - table).abs().argmin(-1)


def tiles(weight, tile):
    """The shape of the grid of scales, and each tile's place in that grid and in the weight."""
    *experts, n, k = weight.shape
    height, width = tile[0] or n, tile[1] or k
    grid = (*experts, -(-n // height), -(-k // width))
    places = itertools.product(*map(range, grid))
    return grid, [
        ((*e, i, j), (*e, slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width)))
        for *e, i, j in places
    ]


def scaled(tile=(128, 128), ending="_scale_inv", dtype=torch.float8_e4m3fn, scales_as=torch.float32, shape=None):
    """`None` in `tile` is a whole dimension. 8-bit scales are exponents, and `shape` rearranges the scales."""

    def write(weight):
        (grid, places), top = tiles(weight, tile), 127 if dtype == torch.int8 else torch.finfo(dtype).max
        codes, scales, decoded = torch.empty(weight.shape), torch.empty(grid), torch.empty(weight.shape)
        for index, place in places:
            scale = weight[place].float().abs().max() / top
            scales[index] = scale = 2 ** scale.log2().ceil() if scales_as.itemsize == 1 else scale.to(scales_as).float()
            values = (weight[place].float() / scale).clamp(-top, top)
            codes[place] = values.round() if dtype == torch.int8 else values.to(dtype).float()
            decoded[place] = codes[place] * scale
        if scales_as.itemsize == 1:
            scales = (scales.log2() + 127).round().to(torch.uint8).view(scales_as)
        scales = scales.to(scales_as)
        return {"": codes.to(dtype), ending: scales if shape is None else scales.reshape(shape)}, decoded

    return write


def mxfp4(codes="", scales="_scale", dtype=torch.uint8):
    def write(weight):
        groups = weight.float().unflatten(-1, (-1, 32))
        exponents = (groups.abs().amax(-1) / 6).log2().ceil()
        nibbles = nearest(groups / 2 ** exponents[..., None], E2M1)
        packed = (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).to(torch.uint8).flatten(-2).view(dtype)
        decoded = (E2M1[nibbles] * 2 ** exponents[..., None]).flatten(-2)
        return {codes: packed, scales: (exponents + 127).to(torch.uint8)}, decoded

    return write


def gpt_oss(weight):
    """Its float banks are `[experts, in, out]`."""
    tensors, decoded = mxfp4("_blocks", "_scales")(weight.mT)
    return tensors | {"_blocks": tensors["_blocks"].unflatten(-1, (-1, 16))}, decoded.mT


def _blockwise(values, size, table):
    blocks = values.split(size)
    maxima = torch.stack([block.abs().max() for block in blocks])
    return torch.cat([nearest(block / top, table) for block, top in zip(blocks, maxima, strict=True)]), maxima


def state_tensor(state):
    return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


def four_bit(nested=False, size=64, storage=torch.uint8, kind="nf4"):
    def write(weight):
        nibbles, maxima = _blockwise(weight.float().flatten(), size, NORMAL)
        state = {"quant_type": kind, "blocksize": size, "dtype": str(weight.dtype)[6:], "shape": list(weight.shape)}
        tensors = {".absmax": maxima, ".quant_map": NORMAL.clone()}
        if nested:
            offset = float(maxima.mean())
            codes, outer = _blockwise(maxima - offset, 256, FINE)
            maxima = FINE[codes] * outer[torch.arange(len(codes)) // 256] + offset
            tensors |= {".absmax": codes.to(torch.uint8), ".nested_absmax": outer, ".nested_quant_map": FINE.clone()}
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset}
        even = torch.cat([nibbles, nibbles.new_zeros(len(nibbles) % 2)])
        tensors[""] = (16 * even[0::2] + even[1::2]).to(torch.uint8).view(storage)[:, None]
        tensors[f".quant_state.bitsandbytes__{kind}"] = state_tensor(state)
        return tensors, (NORMAL[nibbles] * maxima[torch.arange(len(nibbles)) // size]).view(weight.shape)

    return write


def eight_bit(weight):
    maxima = weight.float().abs().amax(1)
    codes = (weight.float() * 127 / maxima[:, None]).round()
    tensors = {"": codes.to(torch.int8), "../SCB": maxima, "_format": torch.tensor(0, dtype=torch.uint8)}
    return tensors, codes * (maxima / 127)[:, None]


def transposed(write):
    """As bitsandbytes stores a `Conv1D`, and fbgemm rounds a bank."""

    def flipped(weight):
        tensors, decoded = write(weight.mT.contiguous())
        return tensors, decoded.mT

    return flipped


def named(key, tensors):
    """An ending that starts with `../` replaces the last part of `key`."""
    owner = key.rpartition(".")[0]
    return {f"{owner}.{end[3:]}" if end[:3] == "../" else key + end: each.contiguous() for end, each in tensors.items()}


def fp8_config(block=(128, 128), **fields):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block} | fields


def compressed_config(*weights, format="float-quantized", **fields):
    activations = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
    shared = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
    groups = {
        f"group_{index}": {"targets": ["Linear"], "weights": shared | each, "input_activations": activations}
        for index, each in enumerate(weights or [{}])
    }
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups} | fields


BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
MXFP4 = {"quant_method": "mxfp4"}


def write_rounded(source, folder, config, write, layers=LAYERS):
    """Round the matching weights of a float checkpoint. Returns the result, and a float twin with the same values."""
    floats, tensors = load_file(source / "model.safetensors"), {}
    for key, weight in floats.items():
        if weight.dim() > 1 and re.search(layers, key):
            stored, decoded = write(weight)
            tensors |= named(key, stored)
            floats[key] = decoded.to(weight.dtype).contiguous()
        else:
            tensors[key] = weight
    paths = folder / "rounded", folder / "twin"
    for path, state in zip(paths, (tensors, floats), strict=True):
        shutil.copytree(source, path)
        save_file(state, path / "model.safetensors", {"format": "pt"})
    edit_config(paths[0], quantization_config=config)
    return paths
