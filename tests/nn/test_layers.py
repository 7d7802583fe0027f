import copy
import pickle
import re

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.pytorch_utils import Conv1D

from dynquant_hf import QuantEmbedding, QuantExperts, QuantLinear
from dynquant_hf.format import WIDTHS, Layout
from dynquant_hf.kernels import ops
from tests.weights import random_packed, relative_error

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def linear_with(weight):
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = weight
    return linear


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", WIDTHS)
def test_each_width_halves_the_error(bits, device):
    linear = linear_with(torch.randn(130, 300, device=device))
    layer = QuantLinear.from_linear(linear, bits=bits, group_size=32)
    assert (layer.bits, layer.group_size, layer.backend) == (bits, 32, device)
    assert layer.nbytes == sum(parameter.nbytes for parameter in layer.parameters())
    assert relative_error(layer.dequantize(), linear.weight) < 1.3 * 2.0**-bits
    assert layer.fit_error == pytest.approx(relative_error(layer.dequantize(), linear.weight), rel=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("n", "k"), [(1, 1), (7, 1), (1, 100), (130, 288)])
def test_a_layer_multiplies_by_its_own_weight(n, k, device):
    conv = Conv1D(n, k)
    nn.init.normal_(conv.bias, std=0.02)
    layer = QuantLinear.from_linear(conv.to(device), bits=8).eval()
    assert relative_error(layer.dequantize(), conv.weight.T) < 0.01
    for shape in [(k,), (0, k), (2, 3, k)]:
        x = torch.randn(shape, device=device)
        with torch.no_grad():
            torch.testing.assert_close(layer(x), x @ layer.dequantize().T + conv.bias, rtol=0.02, atol=0.01)


@pytest.mark.parametrize(
    ("make", "encoding", "limit"),
    [
        (lambda w: w * 1e-8, "compact", 0.1),
        (lambda w: w * 0 + 0.37, "wide", 0.001),
        (lambda w: w * 0.01 - 3, "wide", 0.0006),
        (lambda w: w.abs() + 2, "wide", 0.03),
    ],
    ids=["tiny", "constant", "negative", "positive"],
)
def test_awkward_weights_come_out_right(make, encoding, limit):
    weight = make(torch.randn(128, 128))
    layer = QuantLinear.from_linear(linear_with(weight))
    assert layer.layout.encoding == encoding
    assert relative_error(layer.dequantize(), weight) < limit


def test_groups_far_smaller_than_their_row_keep_their_precision():
    weight = torch.randn(8, 256)
    weight[::2, :64] *= 1e-4
    weight[1::2, 64:128] = 0
    values = QuantLinear.from_linear(linear_with(weight)).dequantize()
    assert relative_error(values[::2, :64], weight[::2, :64]) < 0.12
    assert not values[1::2, 64:128].any()


@pytest.mark.parametrize("grad", [False, True])
def test_wrong_arguments_raise(grad):
    layer = QuantLinear.from_linear(nn.Linear(64, 8)).eval()
    with torch.set_grad_enabled(grad):
        layer(torch.randn(1, 64))
        with pytest.raises(ValueError, match=r"shape \[2, 32\].*must be 64"):
            layer(torch.randn(2, 32))
        with pytest.raises(TypeError, match="float64; cast to one of those") as error:
            layer(torch.randn(1, 64, dtype=torch.float64))
        for dtype in (getattr(torch, name) for name in re.findall(r" (b?float\d+)", str(error.value))):
            assert layer(torch.randn(1, 64, dtype=dtype)).dtype == dtype
        with pytest.raises(RuntimeError, match="on cpu but the packed weight is on meta"):
            copy.deepcopy(layer).to("meta")(torch.randn(1, 64))
        layer.codes.data = layer.codes.data[:4]
        with pytest.raises(ValueError, match=r"codes is torch.int32 \[4, 8\]"):
            layer(torch.randn(1, 64))
    with pytest.raises(ValueError, match="bits=7"):
        QuantLinear.from_linear(nn.Linear(64, 8), bits=7)
    with pytest.raises(ValueError, match="NaN"):
        QuantLinear.from_linear(linear_with(torch.full((4, 32), torch.inf)))


@torch.no_grad()
def test_the_eager_path_follows_replaced_tensors_and_shows_itself_to_tracers():
    first, second = (QuantLinear.from_linear(nn.Linear(64, 8, bias=False)) for _ in range(2))
    x, y = torch.randn(2, 3, 64)
    assert torch.equal(make_fx(first)(x)(y), first(y))
    first.load_state_dict(second.state_dict(), assign=True)
    assert torch.equal(first(x), second(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert first(x).dtype == torch.bfloat16


def test_an_output_may_be_changed_in_place():
    layer = QuantLinear.from_linear(nn.Linear(64, 8))
    for x in (torch.randn(2, 3, 64), torch.randn(2, 3, 64, requires_grad=True)):
        layer.bias.grad = None
        layer(x).mul_(2).sum().backward()
        assert torch.equal(layer.bias.grad, torch.full((8,), 12.0))


def test_multihead_attention_reads_a_packed_weight():
    attention, x = nn.MultiheadAttention(64, 2), torch.randn(5, 1, 64)
    expected = attention(x, x, x)[0]
    attention.out_proj = QuantLinear.from_linear(attention.out_proj, bits=8)
    assert relative_error(attention(x, x, x)[0], expected) < 0.01


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


def test_an_embedding_subclass_keeps_its_behaviour():
    table, ids = Scaled(50, 40), torch.tensor([[0, 49], [7, 7]])
    with pytest.raises(TypeError, match=r"with QuantEmbedding\.from_embedding"):
        QuantEmbedding()
    packed = QuantEmbedding.from_embedding(table, bits=8)
    assert type(table) is Scaled
    for each in (packed, pickle.loads(pickle.dumps(packed))):
        assert torch.equal(each(ids), packed.dequantize()[ids] * 3)
    assert relative_error(packed(ids), table(ids)) < 0.01


def test_a_bank_routes_each_token():
    weights, x, experts = torch.randn(4, 24, 64), torch.randn(3, 64), torch.tensor([[0, 3], [3, 1], [1, 0]])
    bank = QuantExperts.from_weights(weights, bits=8)
    assert relative_error(bank.dequantize(), weights) < 0.01
    assert relative_error(bank(x, experts), torch.einsum("tk,tsnk->tsn", x, weights[experts])) < 0.02


def test_the_operators_keep_torchs_contract():
    matrix = ops._flatten(random_packed(Layout(8, 40, 3, 32, has_col_scale=True)), "auto")
    bank = ops._flatten(random_packed(Layout(8, 40, 3, 32, experts=2)), "auto")
    x, experts = torch.randn(3, 40, requires_grad=True), torch.tensor([[0], [1], [0]])
    for name, arguments in {
        "dequantize": (torch.float16, *matrix),
        "gather": (experts, torch.float32, *matrix),
        "matmul": (x, torch.randn(8, requires_grad=True), True, *matrix),
        "matmul_transposed": (torch.randn(3, 8, requires_grad=True), *matrix),
        "expert_matmul": (x, experts, True, *bank),
        "expert_matmul_transposed": (torch.randn(3, 1, 8, requires_grad=True), experts, *bank),
    }.items():
        results = torch.library.opcheck(getattr(torch.ops.dynquant_hf, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_on_the_eager_path(device):
    layer = QuantLinear.from_linear(nn.Linear(64, 24, device=device))
    dense = layer.dequantize()
    x = torch.randn(64, 2, 3, device=device).permute(1, 2, 0).requires_grad_()
    grad = torch.randn(2, 3, 24, device=device, requires_grad=True)
    out = layer(x)
    assert relative_error(out, x @ dense.T + layer.bias) < 1e-5
    assert relative_error(torch.autograd.grad(out, x, grad, retain_graph=True)[0], grad @ dense) < 1e-5
    (first,) = torch.autograd.grad(out, x, grad, create_graph=True)
    assert relative_error(torch.autograd.grad(first, grad, x)[0], x @ dense.T) < 1e-5
    layer.codes.untyped_storage().resize_(0)  # as FSDP leaves it between passes
    with pytest.raises(RuntimeError, match="codes holds no data"):
        out.sum().backward()


def test_layers_compute_with_their_originals_for_a_while():
    weights, x, ids = torch.randn(2, 8, 64), torch.randn(3, 64), torch.tensor([[1], [0], [1]])
    cases = [
        (QuantLinear.from_linear(linear_with(weights[0])), weights[:1], (x,), x @ weights[0].T),
        (QuantEmbedding.from_embedding(nn.Embedding.from_pretrained(weights[0])), weights[:1], (ids,), weights[0][ids]),
        (QuantExperts.from_weights(weights), weights, (x, ids), torch.einsum("tk,tsnk->tsn", x, weights[ids])),
    ]
    for layer, original, inputs, expected in cases:
        before, keys = layer(*inputs), list(layer.state_dict())
        with layer.computing_with(original):
            torch.testing.assert_close(layer(*inputs), expected)
            assert list(layer.state_dict()) == keys
        assert torch.equal(layer(*inputs), before)
        with pytest.raises(ValueError, match="needs a float weight of shape"):
            layer.computing_with(original.mT)


def test_an_original_of_another_dtype_is_cast_in_slabs(monkeypatch):
    monkeypatch.setattr("dynquant_hf.nn.linear._CAST_WEIGHTS", 3 * 64)
    linear, original, x = nn.Linear(64, 8), torch.randn(1, 8, 64).bfloat16(), torch.randn(2, 3, 64)
    layer = QuantLinear.from_linear(linear)
    with layer.computing_with(original):
        torch.testing.assert_close(layer(x), x @ original[0].float().T + linear.bias)


def test_a_layer_that_turns_float_keeps_none_of_its_state():
    layer = QuantLinear.from_linear(nn.Linear(64, 8))
    layer.loading, layer.exact_for_gradients, layer.backend_choice = False, True, "reference"
    layer.become_float()
    assert vars(layer).keys() == vars(nn.Linear(64, 8)).keys()
    assert layer.state_dict().keys() == {"weight", "bias"} and not layer._buffers


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_train_mode_computes_the_same_without_gradients(mode):
    x, experts = torch.randn(3, 128), torch.tensor([[0], [1], [0]])
    linear, bank = QuantLinear.from_linear(nn.Linear(128, 128)), QuantExperts.from_weights(torch.randn(2, 128, 128))
    expected = linear.train()(x), bank.train()(x, experts)
    with mode():
        assert torch.equal(linear(x), expected[0]) and torch.equal(bank(x, experts), expected[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.filterwarnings("error")
def test_a_power_of_two_leaves_a_layer_packed(dtype):
    layer, x = QuantLinear.from_linear(nn.Linear(128, 128, bias=False, dtype=dtype)).eval(), torch.randn(2, 128)
    weight, out = layer.dequantize(), layer(x)
    with torch.inference_mode():
        layer.weight.div_(32)
    assert torch.equal(layer.dequantize(), weight / 32) and torch.equal(layer(x), out / 32)
    layer.weight.data = layer.weight.data * 32
    assert layer.dense is None and torch.equal(layer.dequantize(), weight)


@pytest.mark.filterwarnings("ignore:Packed layers whose weights are changed")
def test_a_float_weight_in_a_state_dict_is_loaded():
    layer, other, x = QuantLinear.from_linear(nn.Linear(64, 8)), nn.Linear(64, 8), torch.randn(2, 64)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))
    with pytest.raises(ValueError, match=r"weight has shape \[9, 64\]"):
        layer.load_state_dict({"weight": torch.zeros(9, 64)}, strict=False)
