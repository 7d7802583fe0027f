"""The low-rank product on routed tokens, against each expert's whole update."""

import pytest
import torch

from dynquant_hf.nn.routed import Update, routed_update, tile


@pytest.mark.parametrize("routing", ["even", "one expert", "outside"])
@pytest.mark.parametrize(("tokens", "slots", "count"), [(1, 2, 8), (7, 3, 5), (300, 2, 4), (65, 1, 1)])
@pytest.mark.parametrize("row_for_each_pair", [False, True])
def test_values_and_gradients(tokens, slots, count, routing, row_for_each_pair):
    torch.manual_seed(0)
    low, high = {"even": (0, count), "one expert": (count - 1, count), "outside": (-1, count + 1)}[routing]
    experts = torch.randint(low, high, (tokens, slots))
    shapes = [(tokens * slots if row_for_each_pair else tokens, 6), (count, 3, 6), (count, 5, 3)]
    x, down, up = leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    found = routed_update(x, tile(experts, count), Update(down, up, 0.7))
    chosen = (experts.view(-1, 1) == torch.arange(count)).double()
    rows = x if row_for_each_pair else x.repeat_interleave(slots, 0)
    expected = 0.7 * torch.einsum("pe,enk,pk->pn", chosen, up @ down, rows)
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(found)
    torch.testing.assert_close(torch.autograd.grad(found, leaves, grad), torch.autograd.grad(expected, leaves, grad))


def test_no_shape_depends_on_the_routing():
    """The meta device has no values to wait for."""
    with torch.device("meta"):
        x, down, up = (torch.empty(shape, requires_grad=True) for shape in [(2048, 64), (128, 16, 64), (128, 32, 16)])
        tiles = tile(torch.empty(2048, 8, dtype=torch.long), 128)
    routed_update(x, tiles, Update(down, up, 1.0)).sum().backward()
    assert tiles.pairs.numel() < 1.3 * 2048 * 8 and down.grad.shape == down.shape
