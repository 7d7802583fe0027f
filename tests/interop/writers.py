"""Writers of each foreign format, made from its description. They share no code with the readers."""

import json
import re
import shutil
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file


@dataclass
class Grid:
    """A random quantized matrix. Zero points take every value, 0 and the largest included."""

    bits: int
    codes: np.ndarray  # [N, K]
    zero: np.ndarray  # [N, G]
    scale: torch.Tensor  # [N, G]
    group: np.ndarray  # [K]

    @classmethod
    def random(cls, shape, bits=4, group_size=32, sym=False, order=None, dtype=torch.float16, lowest_zero=0, seed=0):
        """`order` seeds an act-order."""
        rng, (n, k) = np.random.default_rng(seed), shape
        group = np.arange(k) // (k if group_size == -1 else group_size)
        size = (n, group[-1] + 1)
        return cls(
            bits,
            rng.integers(0, 2**bits, shape),
            np.full(size, 2 ** (bits - 1)) if sym else rng.integers(lowest_zero, 2**bits, size),
            torch.from_numpy(rng.uniform(0.02, 0.2, size) / 2**bits).to(dtype),
            group if order is None else np.random.default_rng(order).permutation(group),
        )

    def weight(self):
        return torch.from_numpy(self.codes - self.zero[:, self.group]).float() * self.scale.float()[:, self.group]


def stream(values, bits, word_bits=32):
    """Each row as one long integer, cut into words."""
    size = -(-values.shape[1] * bits // word_bits) * word_bits // 8
    rows = [
        sum(value << (bits * at) for at, value in enumerate(row)).to_bytes(size, "little") for row in values.tolist()
    ]
    return np.frombuffer(b"".join(rows), f"<i{word_bits // 8}").reshape(len(rows), -1).copy()


def padded_words(values, bits):
    step = 32 // bits
    return np.hstack([stream(values[:, at : at + step], bits) for at in range(0, values.shape[1], step)])


def gptq(grid, version="gptq_v2", writer="gptqmodel", word_bits=32):
    bits, zero = grid.bits, grid.zero.T
    if version == "gptq_v2":
        qzeros = stream(zero, bits, word_bits)
    elif writer == "autogptq" and bits != 3:
        fields = (zero - 1).reshape(len(zero), -1, 32 // bits)
        qzeros = np.bitwise_or.reduce(fields << (bits * np.arange(32 // bits)), axis=2).astype(np.int32)
    elif bits == 3:
        qzeros = stream((zero - 1) % 8, bits)
    else:
        qzeros = stream(zero, bits, word_bits) - stream(np.ones_like(zero), bits, word_bits)
    return {
        "qweight": stream(grid.codes, bits, word_bits).T,
        "qzeros": qzeros,
        "scales": grid.scale.T,
        "g_idx": grid.group.astype(np.int32),
    }


def awq(grid):
    def pack(values):
        return stream(values.reshape(len(values), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(values.shape), 4)

    return {"qweight": pack(grid.codes.T), "qzeros": pack(grid.zero.T), "scales": grid.scale.T}


def pack_quantized(grid, padded=False):
    pack = padded_words if padded else stream
    tensors = {
        "weight_packed": pack(grid.codes, grid.bits),
        "weight_scale": grid.scale,
        "weight_shape": np.array(grid.codes.shape),
    }
    if (grid.zero != 2 ** (grid.bits - 1)).any():
        tensors["weight_zero_point"] = pack(grid.zero.T, grid.bits).T
    if (np.diff(grid.group) < 0).any():
        tensors["weight_g_idx"] = grid.group.astype(np.int32)
    return tensors


def dynquant(grid, group_size, offsets):
    """Returns the tensors and the weight, which has free offsets in place of the grid's zero points."""
    padding = 0 if group_size == -1 else -grid.codes.shape[1] % group_size
    tensors = {"qweight": stream(np.pad(grid.codes, ((0, 0), (0, padding))), grid.bits), "scales": grid.scale}
    weight = torch.from_numpy(grid.codes) * grid.scale.float()[:, grid.group]
    if offsets is not None:
        tensors["offsets"], weight = offsets, weight + offsets.float()[:, grid.group]
    return tensors, weight


def gptq_config(bits=4, group_size=32, **fields):
    meta = {"quantizer": ["gptqmodel:7.7.0"]}
    base = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "sym": False, "desc_act": False, "meta": meta}
    return base | {"bits": bits, "group_size": group_size} | fields


def awq_config(group_size=32, **fields):
    return {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True} | fields


def config_group(targets=("Linear",), bits=4, group_size=32, sym=False, **weights):
    scheme = {"strategy": "channel"} if group_size == -1 else {"strategy": "group", "group_size": group_size}
    return {"targets": list(targets), "weights": {"type": "int", "num_bits": bits, "symmetric": sym} | scheme | weights}


def pack_quantized_config(*groups, **fields):
    groups = {f"group_{index}": group for index, group in enumerate(groups or [config_group()])}
    base = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    return base | {"version": "0.21.0", "ignore": ["lm_head"], "config_groups": groups} | fields


def dynquant_config(modules, group_size=32, **fields):
    base = {"quant_method": "dynquant", "checkpoint_format": "dynquant-packed", "schema_version": 1}
    return base | {"group_size": group_size, "symmetric": False, "modules": modules} | fields


def as_tensors(name, tensors):
    return {f"{name}.{key}": torch.as_tensor(value).contiguous() for key, value in tensors.items()}


def write_model(source, folder, config, write, layers=r"_proj$|\.w[123]$", transposed=False):
    """Quantize the matching modules of a float checkpoint into `folder / "foreign"`.

    `write(name, shape, seed)` gives a module's tensors and its weight. Those weights go, as floats, into
    `folder / "twin"`. Returns both paths.
    """
    floats, tensors = load_file(source / "model.safetensors"), {}
    for seed, (key, value) in enumerate(sorted(floats.items())):
        name = key.removesuffix(".weight")
        if value.dim() > 1 and re.search(layers, name):
            shape = value.T.shape if transposed else value.flatten(0, -2).shape
            packed, weight = write(name, tuple(shape), seed)
            tensors |= as_tensors(name, packed)
            floats[key] = weight.T.contiguous() if transposed else weight.view(value.shape).contiguous()
        else:
            tensors[key] = value
    paths = folder / "foreign", folder / "twin"
    for path, state in zip(paths, (tensors, floats), strict=True):
        shutil.copytree(source, path)
        save_file(state, path / "model.safetensors", {"format": "pt"})
    edit_config(paths[0], quantization_config=config)
    return paths


def by_grid(pack, **options):
    """A `write` for `write_model` that treats all modules alike."""

    def write(name, shape, seed):
        grid = Grid.random(shape, seed=seed, **options)
        return pack(grid), grid.weight()

    return write


def edit_config(folder, **fields):
    """A field set to None is removed."""
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def edit_tensors(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
