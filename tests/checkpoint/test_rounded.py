"""Single rounded weights, against our own writers and against each format's library."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations import finegrained_fp8
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from dynquant_hf.checkpoint import rounded
from dynquant_hf.checkpoint.reader import open_tensors
from tests.checkpoint.rounding import (
    BNB,
    MXFP4,
    compressed_config,
    eight_bit,
    four_bit,
    fp8_config,
    gpt_oss,
    mxfp4,
    named,
    scaled,
    state_tensor,
)

KEY, STATE = "m.weight", "m.weight.quant_state.bitsandbytes__nf4"
E8M0, FBGEMM = torch.float8_e8m0fnu, {"quant_method": "fbgemm_fp8"}
BLOCKS = {"strategy": "block", "block_structure": [32, 64]}
GROUPS = {"strategy": "group", "group_size": 32}


def weight(*shape, dtype=torch.float32):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(0)
    rows, columns = (2 ** (4 * torch.rand(size, generator=generator)) for size in shape[-2:])
    return (0.001 * torch.randn(shape, generator=generator) * rows[:, None] * columns).to(dtype)


@pytest.fixture
def decode(tmp_path, monkeypatch):
    """Through a file, and in slabs so small that every weight has several."""
    for module in (rounded.scaled, rounded.bitsandbytes):
        monkeypatch.setattr(module, "SLAB", 4096)

    def run(tensors, config, dtype=torch.float32):
        file = str(tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors")
        save_file(
            {key: each.contiguous() for key, each in tensors.items()} | {"norm.weight": torch.ones(4, dtype=dtype)},
            file,
        )
        floats = rounded.as_floats(open_tensors([file]), config)
        assert floats.keys() == {KEY, "norm.weight"}
        decoded = floats[KEY][...]
        assert list(decoded.shape) == floats[KEY].get_shape()
        return decoded

    return run


CASES = {
    "blocks": (fp8_config(), scaled(), (256, 384)),
    "ragged blocks": (fp8_config(), scaled(), (192, 330)),
    "one small block": (fp8_config(), scaled(), (40, 70)),
    "oblong blocks": (fp8_config((16, 64)), scaled((16, 64)), (72, 200)),
    "ue8m0": (fp8_config(scale_fmt="ue8m0"), scaled(scales_as=E8M0, ending="../scale"), (192, 256)),
    "mxfp8": ({"quant_method": "mxfp8"}, scaled((1, 32), scales_as=torch.uint8), (24, 96)),
    "e5m2": (fp8_config(), scaled(dtype=torch.float8_e5m2, scales_as=torch.bfloat16), (130, 130)),
    "tensor": (fp8_config(None), scaled((None, None), shape=()), (96, 160)),
    "AutoFP8": ({"quant_method": "fp8"}, scaled((None, None), "_scale", shape=(1,)), (160, 160)),
    "Mistral": (fp8_config(None), scaled((None, None), "../qscale_weight", shape=()), (96, 160)),
    "bank": (fp8_config((32, 32)), scaled((32, 32)), (3, 80, 72)),
    "bank by tensor": (fp8_config(None), scaled((None, None)), (3, 80, 72)),
    "fp4 among fp8": (fp8_config(), mxfp4(scales="../scale", dtype=torch.int8), (96, 128)),
    "fbgemm": (FBGEMM, scaled((1, None), "_scale"), (96, 96)),
    "fbgemm bank": (FBGEMM, scaled((None, 1), "_scale"), (2, 48, 96)),
    "fbgemm square bank": (FBGEMM, scaled((None, 1), "_scale", shape=(2, 48, 1)), (2, 48, 48)),
    "channel": (compressed_config(), scaled((1, None), "_scale"), (96, 96)),
    "two groups": (compressed_config({}, BLOCKS), scaled((32, 64), "_scale"), (80, 160)),
    "32x64": (compressed_config(BLOCKS | {"block_structure": "32x64"}), scaled((32, 64), "_scale"), (80, 160)),
    "int8": (compressed_config({"type": "int"}), scaled((1, None), "_scale", torch.int8), (96, 96)),
    "packed mxfp4": (compressed_config(GROUPS | {"num_bits": 4}), mxfp4("_packed"), (96, 128)),
    "gpt-oss": (MXFP4, gpt_oss, (3, 96, 80)),
    "nf4": (BNB, four_bit(), (96, 128)),
    "odd size": (BNB, four_bit(kind="fp4", size=128), (91, 127)),
    "double quantization": (BNB, four_bit(nested=True), (150, 200)),
    "bfloat16 storage": (BNB, four_bit(storage=torch.bfloat16), (96, 100)),
    "float32 storage": (BNB, four_bit(nested=True, storage=torch.float32), (96, 100)),
    "8 bits": ({"load_in_8bit": True}, eight_bit, (96, 100)),
}


def written(case):
    config, write, shape = CASES[case]
    tensors, decoded = write(weight(*shape))
    return named(KEY, tensors), config, decoded


@pytest.mark.parametrize("case", CASES)
def test_decodes_what_our_writers_wrote(decode, case):
    tensors, config, expected = written(case)
    assert torch.equal(decode(tensors, config).float(), expected)
    assert torch.dist(expected, weight(*expected.shape)) < 0.2 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_take_the_dtype_of_the_rest_of_the_checkpoint(decode, dtype):
    tensors, config, expected = written("ragged blocks")
    actual = decode(tensors, config, dtype)
    assert actual.dtype == dtype and torch.equal(actual, expected.to(dtype))


@pytest.mark.parametrize("shape", [(256, 384), (3, 128, 256)])
@pytest.mark.parametrize(
    "options", [{}, {"scale_fmt": "ue8m0"}, {"weight_block_size": None}, {"weight_block_size": (32, 64)}]
)
def test_transformers_fp8(decode, options, shape):
    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(**options))
    tensors = finegrained_fp8.Fp8Quantize(owner).convert({KEY: weight(*shape)})
    expected = finegrained_fp8.Fp8Dequantize(owner)._dequantize_one(*tensors.values(), torch.float32)
    assert torch.equal(decode(tensors, owner.quantization_config.to_dict()), expected)


def test_transformers_mxfp4(decode):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 40, 5, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 40, 5), generator=generator, dtype=torch.uint8)
    actual = decode({f"{KEY}_blocks": blocks, f"{KEY}_scales": scales}, MXFP4)
    assert torch.equal(actual, convert_moe_packed_tensors(blocks, scales))


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "MXFP8", "MXFP4"])
def test_compressed_tensors(decode, preset):
    pytest.importorskip("compressed_tensors")
    from tests.checkpoint.libraries import compress, decompress

    model = torch.nn.ModuleDict({"m": torch.nn.Linear(352, 200, bias=False)})
    model.m.weight.data = weight(200, 352)
    config = compress(model, preset)
    tensors = {key: each.clone() for key, each in model.state_dict().items() if "input_" not in key}
    assert tensors.get(KEY, tensors.get(f"{KEY}_packed")).element_size() == 1
    assert torch.equal(decode(tensors, config).float(), decompress(model).m.weight.float())


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((150, 200), torch.bfloat16, {}),
        ((150, 200), torch.float16, {"compress_statistics": True, "quant_storage": torch.bfloat16}),
        ((96, 100), torch.float32, {"quant_storage": torch.float32, "blocksize": 256}),
        ((91, 127), torch.float32, {"compress_statistics": True}),
    ],
)
@torch.compiler.set_stance("force_eager")  # bitsandbytes would spend half a minute compiling
def test_bitsandbytes_4_bits(decode, kind, shape, dtype, options):
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(weight(*shape, dtype=dtype), quant_type=kind, **options)
    tensors = {KEY: codes} | {f"{KEY}.{name}": each for name, each in state.as_dict(packed=True).items()}
    actual, expected = decode(tensors, BNB), functional.dequantize_4bit(codes, state)
    # Its kernels have their own copy of the table, with fewer digits.
    torch.testing.assert_close(actual, expected, rtol=max(1e-5, torch.finfo(dtype).eps), atol=0)


def test_bitsandbytes_8_bits(decode):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(100, 96, bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": weight(96, 100)})
    tensors = layer.to("cpu").state_dict(prefix="m.")
    expected = bnb.functional.int8_vectorwise_dequant(tensors[KEY], tensors["m.SCB"])
    torch.testing.assert_close(decode(tensors, BNB), expected, rtol=1e-6, atol=0)


def restated(**fields):
    return lambda tensors: tensors.update({STATE: state_tensor(json.loads(bytes(tensors[STATE].tolist())) | fields)})


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors[key])})


def spoiled(key, value):
    return lambda tensors: tensors[key].view(torch.uint8).flatten()[-4:].fill_(value)


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        ("blocks", changed(f"{KEY}_scale_inv", lambda each: each.T), r"scale_inv is F32 \[3, 2\].* 128 x 128"),
        ("blocks", changed(f"{KEY}_scale_inv", lambda each: each.int()), "scale_inv is I32"),
        ("blocks", changed(KEY, lambda each: each.bfloat16()), "was cast after it was rounded"),
        ("blocks", changed(KEY, lambda each: each.view(torch.uint8)), "weight is U8"),
        ("blocks", spoiled(f"{KEY}_scale_inv", 255), "NaN"),
        ("blocks", spoiled(KEY, 127), "NaN"),
        ("ue8m0", spoiled("m.scale", 255), "NaN"),
        ("channel", lambda tensors: tensors.update({f"{KEY}_zero_point": torch.ones(96, 1)}), "zero_point is not zero"),
        ("packed mxfp4", changed(f"{KEY}_scale", lambda each: each.to(torch.float8_e4m3fn)), "NVFP4"),
        ("packed mxfp4", lambda tensors: tensors.update({KEY: weight(96, 128)}), "both rounded and as floats"),
        ("gpt-oss", changed(f"{KEY}_blocks", lambda each: each[..., :8]), "_blocks is U8"),
        ("gpt-oss", spoiled(f"{KEY}_scales", 255), "NaN"),
        ("nf4", lambda tensors: tensors.pop(STATE), "lacks the tensor m.weight.quant_state"),
        ("nf4", lambda tensors: tensors.pop(KEY), "lacks the tensor m.weight;"),
        ("nf4", lambda tensors: tensors.pop(f"{KEY}.absmax"), "lacks the tensor m.weight.absmax"),
        ("nf4", changed(STATE, lambda each: each[:-3]), "nf4: it is not the table"),
        ("nf4", changed(KEY, lambda each: each.half()), "takes 6144 bytes"),
        ("nf4", restated(blocksize=128), r"absmax is F32 \[192\].* blocks of 128"),
        ("nf4", restated(quant_type="af4"), "quant_type='af4'"),
        ("nf4", restated(shape=[2**40, 2**40]), "takes"),
        ("nf4", restated(shape="96"), "shape='96'"),
        ("nf4", spoiled(f"{KEY}.absmax", 255), "NaN"),
        ("double quantization", lambda tensors: tensors.pop(f"{KEY}.nested_absmax"), "nested_absmax"),
        ("double quantization", restated(nested_offset=None), "nested_offset"),
        ("8 bits", changed("m.SCB", lambda each: each[1:]), r"SCB is F32 \[95\]"),
        ("8 bits", changed(KEY, lambda each: each.half()), "matrix of I8"),
        ("8 bits", changed(f"{KEY}_format", lambda each: each + 2), "tiled order"),
    ],
)
def test_damage_is_named(decode, case, change, cause):
    tensors, config, _ = written(case)
    change(tensors)
    with pytest.raises(ValueError, match=cause):
        decode(tensors, config)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (fp8_config((16, 64)), "none of the formats .* 16 x 64"),
        (fp8_config([128]), "weight_block_size must be two"),
        (MXFP4, "none of the formats"),
        (BNB, "quant_method says 'bitsandbytes'"),
        (compressed_config(format="nvfp4-pack-quantized"), "format='nvfp4-pack-quantized'"),
        (compressed_config(format="dense"), "format='dense'"),
        (compressed_config(transform_config={"config_groups": {}}), "transformed inputs"),
        (compressed_config(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed_config(config_groups=[]), "config_groups must be a table"),
        (compressed_config({"num_bits": 6}), "num_bits=6"),
        (compressed_config({"symmetric": False}), "symmetric=False"),
        (compressed_config({"strategy": "tensor_group"}), "strategy='tensor_group'"),
        (compressed_config(GROUPS | {"actorder": "group"}), "actorder"),
        (compressed_config(GROUPS | {"group_size": 0}), "group_size"),
        (compressed_config(BLOCKS, BLOCKS | {"block_structure": [30, 60]}), "more than one"),
    ],
)
def test_settings_that_cannot_be_followed_are_named(decode, config, cause):
    with pytest.raises(ValueError, match=cause):
        decode(written("two groups")[0], config)
