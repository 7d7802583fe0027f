"""Each reader against an independent writer, one matrix at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynquant_hf.hf.foreign import open_reader
from dynquant_hf.interop import convert
from dynquant_hf.interop.reader import Source, pack_stream, unpack_stream
from tests.interop import writers
from tests.interop.writers import Grid, awq_config, config_group, dynquant_config, gptq_config, pack_quantized_config
from tests.weights import decoded, relative_error

SHAPE = (64, 384)


def read(config, tensors, shape=SHAPE):
    matrix = open_reader(config, writers.as_tensors("m", tensors)).read(Source("m", "m", shape[1]))
    parts = [(matrix, convert.Share(torch.arange(shape[0]), torch.arange(shape[0])))]
    weight = convert.repack(parts, convert.joint_layout(parts, (1, *shape)), torch.device("cpu"))
    weight.check_shapes()
    weight.check_values()
    assert relative_error(decoded(weight), convert.decode(parts, *shape, torch.float32)) < 1e-3
    return weight


def assert_exact(config, tensors, grid):
    weight = read(config, tensors, grid.codes.shape)
    assert torch.equal(decoded(weight), grid.weight())
    return weight.layout


@given(st.integers(1, 8), st.integers(1, 3), st.integers(1, 100), st.integers(0, 99))
def test_streams(bits, rows, count, seed):
    values = np.random.default_rng(seed).integers(0, 2**bits, (rows, count))
    words = torch.from_numpy(writers.stream(values, bits))
    assert unpack_stream(words, bits, count).tolist() == values.tolist()
    assert torch.equal(pack_stream(torch.from_numpy(values).byte(), bits), words)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("sym", [False, True])
def test_gptq(version, bits, sym):
    grid = Grid.random(SHAPE, bits, sym=sym, order=1)
    if not sym:  # both extremes in every field of a word, alone and in runs
        grid.zero[:, :4] = np.array([[0, 2**bits - 1, 0, 2**bits - 1], [2**bits - 1, 0, 0, 2**bits - 1]] * 32)
    config = gptq_config(bits, checkpoint_format=version, sym=sym, desc_act=True)
    assert assert_exact(config, writers.gptq(grid, version), grid).has_perm


@pytest.mark.parametrize("order", [None, 1])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [(32, 32), (64, 64), (96, 32), (128, 128), (160, 32), (192, 64), (256, 128), (1024, 128), (-1, -1)],
)
def test_group_sizes(theirs, ours, order):
    grid = Grid.random((32, 416), group_size=theirs, order=order)
    layout = assert_exact(gptq_config(4, theirs, desc_act=bool(order)), writers.gptq(grid), grid)
    assert (layout.group_size, layout.has_perm) == (ours, bool(order) and 0 < theirs < 416)


@pytest.mark.parametrize("word_bits", [8, 16, 64])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gptq_pack_dtype(word_bits, bits):
    grid = Grid.random(SHAPE, bits)
    config = gptq_config(bits, checkpoint_format="gptq", pack_dtype=f"int{word_bits}")
    assert_exact(config, writers.gptq(grid, "gptq", word_bits=word_bits), grid)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_autogptq_is_read_unless_it_destroyed_zero_points(bits):
    config = {"bits": bits, "group_size": 32, "desc_act": False, "sym": False}
    grid = Grid.random(SHAPE, bits, lowest_zero=1)
    grid.zero[31, 0] = 0  # the last field of a word has nothing above it to overwrite
    tensors = writers.gptq(grid, "gptq", "autogptq")
    del tensors["g_idx"]
    assert_exact(config, tensors, grid)
    grid.zero[1, 0] = 0
    with pytest.raises(ValueError, match=r"m\.qzeros .* beyond recovery"):
        read(config, writers.gptq(grid, "gptq", "autogptq"))
    grid.zero[0, 0], grid.zero[2, 1] = 0, 2**bits - 1
    for version, advice in {
        "gptq": {"meta": {"quantizer": "gptqmodel"}},
        "gptq_v2": {"checkpoint_format": "gptq_v2"},
    }.items():
        with pytest.raises(ValueError, match=r"meta\.quantizer to 'gptqmodel'.*checkpoint_format .* to 'gptq_v2'"):
            read(config, writers.gptq(grid, version))
        assert_exact(config | advice, writers.gptq(grid, version), grid)


@pytest.mark.parametrize(("written", "label"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_mislabelled_version(written, label, bits):
    tensors = writers.gptq(grid := Grid.random(SHAPE, bits, sym=True), written)
    with pytest.raises(ValueError, match=f"checkpoint_format .* those of '{written}'"):
        read(gptq_config(bits, checkpoint_format=label, sym=True), tensors)
    assert_exact(gptq_config(bits, checkpoint_format=written, sym=True), tensors, grid)


def test_asymmetric_zero_points_labelled_symmetric_are_reported():
    grid = Grid.random(SHAPE)
    with pytest.warns(UserWarning, match="sym is true"):
        assert_exact(gptq_config(sym=True), writers.gptq(grid), grid)


@pytest.mark.parametrize("g_idx", [[12], [-1], [1], [0] * 384])
def test_bad_g_idx(g_idx):
    tensors = writers.gptq(Grid.random(SHAPE))
    tensors["g_idx"][: len(g_idx)] = g_idx
    with pytest.raises(ValueError, match=r"m\.g_idx"):
        read(gptq_config(), tensors)


@pytest.mark.parametrize("group_size", [32, 96, 128, -1])
def test_awq(group_size):
    grid = Grid.random(SHAPE, group_size=group_size)
    grid.codes[:8, 0], grid.zero[0] = range(8), 0
    assert_exact(awq_config(group_size, version="GEMM"), writers.awq(grid), grid)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize(
    ("shape", "group_size", "sym"), [((37, 128), 64, False), ((5, 100), -1, True), ((9, 20), -1, False)]
)
def test_pack_quantized(padded, bits, shape, group_size, sym):
    """At 20 columns both packings of three bits take two words, and only the version tells them apart."""
    grid = Grid.random(shape, bits, group_size, sym, dtype=torch.bfloat16)
    group = config_group(bits=bits, group_size=group_size, sym=sym)
    config = pack_quantized_config(group, version="0.17.1" if padded else "0.18.0")
    layout = assert_exact(config, writers.pack_quantized(grid, padded), grid)
    assert layout.bits == {1: 2, 7: 8}.get(bits, bits)


def test_pack_quantized_with_act_order_and_unpacked_zero_points():
    grid = Grid.random(SHAPE, order=1)
    tensors = writers.pack_quantized(grid) | {"weight_zero_point": (grid.zero - 8).astype(np.int8)}
    assert assert_exact(pack_quantized_config(config_group(actorder="group")), tensors, grid).has_perm


def test_pack_quantized_with_one_scale():
    grid = Grid.random(SHAPE, group_size=-1, sym=True)
    grid.scale[:] = 0.01
    tensors = writers.pack_quantized(grid) | {"weight_scale": grid.scale[0]}
    assert_exact(pack_quantized_config(config_group(sym=True, strategy="tensor")), tensors, grid)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_negative_zero_and_extreme_scales_are_exact(dtype):
    grid = Grid.random(SHAPE, dtype=dtype)
    grid.scale[0], grid.scale[1, ::2], grid.scale[2], grid.scale[3] = 0, 0, 6e-8, 6e4
    grid.scale[4:, ::3] *= -1
    assert_exact(gptq_config(), writers.gptq(grid), grid)


def test_float32_scales_are_rounded_to_16_bits():
    grid = Grid.random(SHAPE, dtype=torch.float32)
    weight = read(pack_quantized_config(), writers.pack_quantized(grid))
    torch.testing.assert_close(decoded(weight), grid.weight(), rtol=2**-11, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("columns", "group_size"), [(128, 32), (100, 96), (100, -1)])
def test_dynquant(dtype, bits, columns, group_size):
    grid = Grid.random((32, columns), bits, group_size, dtype=dtype)
    offsets = (-grid.scale.float() * torch.from_numpy(grid.zero + 0.37)).to(dtype)
    # Rows that are constant, constant in part, far from zero, and further than a centre can reach.
    grid.scale[0], grid.scale[1, 0], offsets[2], grid.scale[3], offsets[3] = 0, 0, 3, 1e-5, -0.7
    tensors, expected = writers.dynquant(grid, group_size, offsets)
    config = dynquant_config({"m": {"bits": bits, "out_features": 32, "group_size": group_size}}, group_size=64)
    actual = decoded(read(config, tensors, (32, columns)))
    assert ((actual - expected).norm(dim=1) <= 1e-3 * expected.norm(dim=1)).all()
    assert torch.equal(actual[0], expected[0])


def test_dynquant_without_offsets():
    tensors, expected = writers.dynquant(Grid.random(SHAPE), 32, None)
    assert torch.equal(decoded(read(dynquant_config({"m": 4}, symmetric=True), tensors)), expected)
    with pytest.warns(UserWarning, match="lack their offsets"):
        read(dynquant_config({"m": 4}), tensors)


def test_slabs(monkeypatch):
    monkeypatch.setattr(convert, "_SLAB", 1)
    grid = Grid.random((104, 64))
    assert_exact(awq_config(), writers.awq(grid), grid)
    assert_exact(gptq_config(), writers.gptq(grid), grid)


GRID = Grid.random(SHAPE)
TENSORS = {
    "gptq": writers.gptq(GRID),
    "awq": writers.awq(GRID),
    "compressed-tensors": writers.pack_quantized(GRID),
    "dynquant": writers.dynquant(GRID, 32, GRID.scale)[0],
}


@pytest.mark.parametrize(
    ("config", "field"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method"),
        (gptq_config(5), "bits=5"),
        (gptq_config(8), r"qweight .* bits=8"),
        (gptq_config(group_size=16), "group_size=16"),
        (gptq_config(group_size=64), r"scales .* group_size=64"),
        (gptq_config(checkpoint_format="gptq_p"), "checkpoint_format='gptq_p'"),
        (gptq_config(format="marlin"), "format='marlin'"),
        (gptq_config(format="gptq"), "contradicts"),
        (gptq_config(is_marlin_format=True), "is_marlin_format"),
        (gptq_config(rotation="hadamard"), "rotation"),
        (gptq_config(pack_dtype="float16"), "pack_dtype"),
        (gptq_config(dynamic={"(": {}}), "dynamic"),
        (gptq_config(dynamic={"m": {"bits": 6}}), r"dynamic\['m'\]\.bits"),
        (awq_config(version="gemv"), "version='gemv'"),
        (awq_config(backend="llm-awq"), "backend"),
        (awq_config(bits=8), "bits=8"),
        (awq_config(zero_point=False), "zero_point"),
        (pack_quantized_config(format="float-quantized"), "format='float-quantized'"),
        (pack_quantized_config(config_group() | {"format": "nvfp4-pack-quantized"}), r"group_0\.format"),
        (pack_quantized_config(config_group() | {"input_activations": {"num_bits": 8}}), "input_activations"),
        (pack_quantized_config(config_group(type="float")), r"weights\.type"),
        (pack_quantized_config(config_group(strategy="block")), "strategy"),
        (pack_quantized_config(config_group(bits=3)), r"weight_packed .* num_bits=3"),
        (pack_quantized_config(config_group(sym=True)), "symmetric"),
        (pack_quantized_config(config_group(actorder="group")), "weight_g_idx"),
        (pack_quantized_config(config_group(["other"])), "targets"),
        (pack_quantized_config(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
        (pack_quantized_config(transform_config={"config_groups": {}}), "transform_config"),
        (pack_quantized_config(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (dynquant_config({"m": 4}, schema_version=2), "schema_version"),
        (dynquant_config({"m": 4}, checkpoint_format="other"), "checkpoint_format"),
        (dynquant_config({"m": 5}), "bits=5"),
        (dynquant_config({"m": {"bits": 4, "out_features": 3}}), "out_features"),
        (dynquant_config({}), "modules"),
    ],
)
def test_unsupported_config_names_the_field(config, field):
    with pytest.raises(ValueError, match=field):
        read(config, TENSORS.get(config["quant_method"], {}))


@pytest.mark.parametrize(
    "config", [gptq_config(desc_act=True), awq_config(), pack_quantized_config(), dynquant_config({"m": 4})]
)
def test_damaged_tensor_is_named(config):
    whole = {key: torch.as_tensor(value) for key, value in TENSORS[config["quant_method"]].items()}
    for key, value in whole.items():
        damaged = [whole | {key: value[..., :-1]}, whole | {key: value.double()}]
        if value.is_floating_point():
            damaged.append(whole | {key: value / 0})
        if key != "offsets":
            damaged.append({other: each for other, each in whole.items() if other != key})
        for tensors in damaged:
            # Where the scales count the rows, cutting them shows as a mismatch with the codes.
            with pytest.raises(ValueError, match=rf"m\.({key}|qweight)" if key == "scales" else rf"m\.{key}"):
                read(config, tensors)
