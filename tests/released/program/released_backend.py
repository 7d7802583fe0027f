"""A backend plug-in written against version 0.1.0. It overrides every method, and relies on what each is handed."""

import os
from collections import Counter

import torch

from dynquant_hf.kernels.backend import Backend

CALLS = Counter()


def stored_floats(tensor, dtype):
    return tensor.detach().contiguous().view(dtype).float()


def decode(weight):
    """The whole weight from its bytes, as docs/format.md defines it."""
    layout, bits = weight.layout, weight.layout.bits
    assert layout.encoding in ("compact", "wide") and layout.wide == (layout.encoding == "wide")
    assert (layout.has_col_scale, layout.has_perm) == (weight.col_scale is not None, weight.perm is not None)
    assert weight.codes.shape == (layout.experts * layout.out_features, layout.blocks * bits)
    assert weight.tensors().keys() == layout.tensor_specs().keys() and weight.device.type == "cpu"
    column = torch.arange(layout.in_features)
    h, u, t, e = column // 16 % 2, column // 8 % 2, column // 2 % 4, column % 2
    codes, done, quad = 0, 0, 2 * t + h
    for plane in {2: [2], 3: [2, 1], 4: [4], 5: [4, 1], 6: [4, 2], 8: [8]}[bits]:
        words = weight.codes[:, column // 32 * bits + done + quad // (8 // plane)]
        codes += (words >> (8 * (2 * e + u) + plane * (quad % (8 // plane))) & (2**plane - 1)) << done
        done += plane
    if layout.wide:
        scale, centre = stored_floats(weight.groups, torch.float16).view(layout.rows, -1, 2).unbind(-1)
    else:
        s, c = weight.groups.view(layout.rows, layout.groups_per_row, 2).unbind(-1)
        scale, centre = (1 + s % 32 / 32) * 2 ** ((s // 32).float() - 8), stored_floats(c, torch.int8) * 2 ** (bits - 8)
    group = column * 0 if layout.group_size == -1 else column // layout.group_length
    out = (codes - 2 ** (bits - 1) - centre[:, group]) * scale[:, group]
    out = (out * stored_floats(weight.row_scale, torch.bfloat16)).view(layout.experts, -1, layout.in_features)
    if layout.has_col_scale:
        out = out * stored_floats(weight.col_scale, torch.bfloat16).view(layout.experts, 1, -1)
    torch.testing.assert_close(out.flatten(0, 1), weight.decode(torch.arange(layout.rows)))
    return out.flatten(0, 1)


def routed(weight, experts):
    return decode(weight).unflatten(0, (weight.layout.experts, -1))[experts]


class Minimal(Backend):
    """Overriding `dequantize` alone serves every product."""

    name = "minimal"
    priority = -1
    slab_weights = 1024

    def dequantize(self, weight, start, stop, dtype):
        CALLS["minimal"] += 1
        return decode(weight)[start:stop].to(dtype)


class Complete(Backend):
    name = "complete"
    priority = int(os.environ.get("PLUG_IN_PRIORITY", 1))
    device_types = ("cpu",)

    def refusal(self, device):
        CALLS["refusal"] += 1
        return super().refusal(device) if device.type == "cpu" else "use a CPU"

    def dequantize(self, weight, start, stop, dtype):
        CALLS["dequantize"] += 1
        return decode(weight)[start:stop].to(dtype)

    def gather(self, weight, rows, dtype):
        CALLS["gather"] += 1
        assert rows.dtype == torch.int64 and rows.dim() == 1
        return decode(weight)[rows].to(dtype)

    def matmul(self, x, weight, bias, exact):
        CALLS["matmul"] += 1
        assert x.dim() == 2 and x.is_contiguous() and isinstance(exact, bool)
        return torch.nn.functional.linear(x, decode(weight).to(x.dtype), bias)

    def matmul_transposed(self, grad, weight):
        CALLS["matmul_transposed"] += 1
        return torch.mm(grad, decode(weight).to(grad.dtype))

    def expert_matmul(self, x, experts, weight, exact):
        CALLS["expert_matmul"] += 1
        assert experts.dtype == torch.int64 and isinstance(exact, bool)
        return torch.einsum("tk,tsnk->tsn", x, routed(weight, experts).to(x.dtype))

    def expert_matmul_transposed(self, grad, experts, weight):
        CALLS["expert_matmul_transposed"] += 1
        return torch.einsum("tsn,tsnk->tk", grad, routed(weight, experts).to(grad.dtype))

    def bind(self, weight):
        CALLS["bind"] += 1
        matrix = decode(weight)

        def bound(x, bias):
            CALLS["bound"] += 1
            return torch.nn.functional.linear(x, matrix.to(x.dtype), bias)

        return bound

    def fit(self, weight, importance, row_scale, layout, search):
        CALLS["fit"] += 1
        assert weight.shape[1] == importance.shape[1] == layout.in_features and row_scale.shape == (len(weight),)
        assert search.rounds > 0 and len(search.starts[0]) == 2 and isinstance(search.integer_centre, bool)
        codes, groups, errors = super().fit(weight, importance, row_scale, layout, search)
        assert errors.shape == (len(weight), layout.groups_per_row)
        return codes, groups, errors
