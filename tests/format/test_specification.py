"""A decoder written from docs/format.md alone, with no torch arithmetic, against ours."""

import math
import struct
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynquant_hf.format import GROUP_SIZES, WIDTHS, Layout, grid, manifest, trellis
from dynquant_hf.format.codes import pack_codes, unpack_codes
from tests.weights import decoded, random_packed

layouts = st.builds(
    Layout,
    out_features=st.integers(1, 3),
    in_features=st.integers(1, 200),
    bits=st.sampled_from(WIDTHS),
    group_size=st.sampled_from(GROUP_SIZES),
    encoding=st.sampled_from(["compact", "wide"]),
    has_col_scale=st.booleans(),
    has_perm=st.booleans(),
    experts=st.integers(1, 2),
)
#: For each width, the multiplier and the start.
CONSTANTS = {
    2: (2564791475, 404),
    3: (846641851, 2920),
    4: (4088622001, 240),
    5: (2184198333, 1632),
    6: (3415432947, 512),
}


def bfloat16(pair):
    return struct.unpack("<f", bytes([0, 0, *pair]))[0]


def read_code(words, column, bits):
    block = words[column // 32 * bits :]
    h, u, t, e = column % 32 // 16, column % 16 // 8, column % 8 // 2, column % 2
    quad, code, done = 2 * t + h, 0, 0
    for p in {2: [2], 3: [2, 1], 4: [4], 5: [4, 1], 6: [4, 2], 8: [8]}[bits]:
        f = 8 // p
        code |= (block[done + quad // f] >> (8 * (2 * e + u) + p * (quad % f)) & (2**p - 1)) << done
        done += p
    return code


def decode_by_the_book(record, stored):
    n, k, bits = record["out_features"], record["in_features"], record["bits"]
    weight = [[None] * k for _ in stored["codes"]]
    for r, row in enumerate(weight):
        for j in range(k):
            g, at = 0 if record["group_size"] == -1 else j // record["group_size"], r // n * k + j
            if record["encoding"] == "wide":
                scale, centre = struct.unpack_from("<ee", bytes(stored["groups"][r]), 4 * g)
            else:
                s, c = struct.unpack_from("Bb", bytes(stored["groups"][r]), 2 * g)
                scale, centre = (1 + s % 32 / 32) * 2.0 ** (s // 32 - 8), c * 2.0 ** (bits - 8)
            value = (read_code(stored["codes"][r], j, bits) - 2 ** (bits - 1) - centre) * scale
            value *= bfloat16(stored["row_scale"][r])
            value *= bfloat16(stored["col_scale"][at]) if record["has_col_scale"] else 1
            row[stored["perm"][at] if record["has_perm"] else j] = value
    return torch.tensor(weight)


def read_levels(words, columns, bits):
    (multiplier, window), stream = CONSTANTS[bits], sum(word % 2**32 << 32 * i for i, word in enumerate(words))
    levels = []
    for j in range(columns):
        window = window // 2**bits + (stream >> j * bits) % 2**bits * 2 ** (12 - bits)
        levels.append(sum((window * multiplier % 2**32).to_bytes(4, "little")) - 510)
    return levels


def transformed(values):
    p = len(values)
    return [sum(-x if (i & j).bit_count() % 2 else x for j, x in enumerate(values)) / math.sqrt(p) for i in range(p)]


def rotated_back(values):
    k = len(values)
    p = max(2**power for power in range(9) if 2**power <= k)
    if k % p:
        values[-p:] = [-x if (i & i // 2).bit_count() % 2 else x for i, x in enumerate(transformed(values[-p:]))]
    for start in range(0, k // p * p, p):
        values[start : start + p] = transformed(values[start : start + p])
    return values


def decode_trellis_by_the_book(record, stored):
    n, k, weight = record["out_features"], record["in_features"], []
    for r, words in enumerate(stored["codes"]):
        values, size = rotated_back(read_levels(words, k, record["bits"])), bfloat16(stored["row_scale"][r])
        weight.append([x * size * bfloat16(stored["col_scale"][r // n * k + j]) for j, x in enumerate(values)])
    return torch.tensor(weight)


def test_the_page_has_these_constants_and_a_true_example():
    page = (Path(__file__).parents[2] / "docs/format.md").read_text(encoding="utf-8")
    for bits, (multiplier, start) in CONSTANTS.items():
        assert f"| {bits} | {multiplier} | {start} |" in page
    levels = read_levels([0x87654321], 3, 4)
    assert f"levels {levels[0]}, {levels[1]} and {levels[2]}".replace("-", "−") in page


@pytest.mark.parametrize("bits", CONSTANTS)
def test_the_documented_trellis_decoder_agrees(bits):
    """With one transform and with several, and with and without one that overlaps."""
    shapes = [(2, columns, 2) for columns in (1, 2, 3, 31, 32, 33, 100)] + [
        (1, columns, 1) for columns in (257, 512, 576)
    ]
    for seed, (rows, columns, experts) in enumerate(shapes):
        assert_agrees(trellis.layout_of(rows, columns, bits, experts), seed, decode_trellis_by_the_book, 1e-7)


@given(layouts, st.integers(0, 1000))
def test_the_documented_decoder_agrees(layout, seed):
    assert_agrees(layout, seed, decode_by_the_book, 1e-12)


def assert_agrees(layout, seed, decode, tolerance):
    weight = random_packed(layout, seed)
    weight.check_shapes()
    weight.check_values()
    expected = decode(layout.to_dict(), {name: t.tolist() for name, t in weight.tensors().items()})
    torch.testing.assert_close(decoded(weight), expected, rtol=1e-6, atol=tolerance)
    assert layout.nbytes == sum(tensor.nbytes for tensor in weight.tensors().values())
    assert Layout.from_dict(layout.to_dict()) == Layout.from_signature(layout.signature) == layout


@given(st.sampled_from(WIDTHS), st.integers(1, 5), st.integers(1, 300), st.integers(0, 1000))
def test_codes_survive_packing(bits, rows, columns, seed):
    codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    words = pack_codes(codes, bits)
    assert words.shape == (rows, math.ceil(columns / 32) * bits)
    assert torch.equal(unpack_codes(words, bits, columns), codes)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("bits", WIDTHS)
def test_snapped_grids_are_stored_exactly(bits, wide):
    scale = grid.snap_scale(torch.logspace(-9, 1, 500)[None], wide)
    centre = grid.snap_centre(torch.linspace(-300, 300, 500)[None], bits, wide)
    stored = grid.decode_groups(grid.encode_groups(scale, centre, bits, wide), bits, wide)
    assert torch.equal(stored[0], scale)
    assert torch.equal(stored[1], centre)


@pytest.mark.parametrize(
    ("field", "value"),
    [("bits", 7), ("bits", 4.0), ("group_size", 48), ("encoding", "nf4"), ("in_features", 2**40), ("rotation", 1)],
)
def test_a_bad_record_names_its_field(field, value):
    with pytest.raises(ValueError, match=field):
        Layout.from_dict(Layout(8, 8, 4, 32).to_dict() | {field: value})


def test_an_older_manifest_is_upgraded_step_by_step(monkeypatch):
    layout = Layout(8, 64, 4, 32)

    def saved(version):
        return {"format_version": version, "modules": {"head": {**layout.to_dict(), "bits": "2"}}}

    def with_bits(change):
        return lambda old: {"modules": {k: v | {"bits": change(v["bits"])} for k, v in old["modules"].items()}}

    monkeypatch.setitem(manifest.UPGRADES, -1, with_bits(int))
    monkeypatch.setitem(manifest.UPGRADES, 0, with_bits(lambda bits: 2 * bits))
    assert manifest.Manifest.take_from(saved(-1)).modules == {"head": layout}
    for version in (-2, 3, False):
        with pytest.raises(ValueError, match=f"format_version={version}"):
            manifest.Manifest.take_from(saved(version))
