"""The CUDA kernels of a training step in torch: their reference, which also stands in for them on a CPU."""

import torch

from dynquant_hf.kernels.step import GATES
from dynquant_hf.train.stage import saving_in_place


def _gated(gate, x, size):
    return GATES[gate](x[:, :size]) * x[:, size : 2 * size]


def _both(function, x, grad):
    """The result, and the gradient of x."""
    with torch.enable_grad(), saving_in_place():
        result = function(leaf := x.detach().float().requires_grad_())
        return result.detach(), torch.autograd.grad(result, leaf, grad.float())[0]


def _turned(x, cos, sin):
    first, second, rest = x.split([cos.shape[2] // 2] * 2 + [x.shape[3] - cos.shape[2]], 3)
    turned = torch.cat([first, second], 3) * cos[:, None] + torch.cat([-second, first], 3) * sin[:, None]
    return torch.cat([turned, rest], 3)


class InTorch:
    def __init__(self, device):
        self.device = torch.device(device)

    def copy(self, x, out):
        out.copy_(x)

    def gate(self, gate, x, out):
        out.copy_(_gated(gate, x.float(), out.shape[1]))

    def gate_backward(self, gate, x, grad, out):
        size = grad.shape[1]
        grad[:], out[:, : 2 * size] = _both(lambda each: _gated(gate, each, size), x[:, : 2 * size], grad)

    def norm(self, norm, x, out):
        out.copy_(norm(x.float()))

    def norm_backward(self, norm, x, grad, out):
        grad[:], out[:] = _both(norm, x, grad)

    def rotate(self, x, cos, sin, transposed):
        return _both(lambda each: _turned(each, cos.float(), sin.float()), x, x)[transposed].to(x.dtype)

    def move_adapters(self, adapters, downs, ups, collect):
        if not collect:
            downs.zero_(), ups.zero_()
        start = 0
        for a, b, scale, first in adapters:
            down, up = downs[start : start + len(a)], ups[first : first + len(b), start : start + len(a)]
            if collect:
                a[:], b[:] = down, up.float() * scale
            else:
                down[:], up[:] = a, b.float() * scale
            start += len(a)
