"""Every backend's fit against the plain-torch search."""

import pytest
import torch

from dynquant_hf.format import GROUP_SIZES, WIDTHS, Layout, PackedWeight, grid
from dynquant_hf.kernels import registry
from dynquant_hf.kernels.search import Search, search_grids
from tests.weights import decoded

STARTS = ((1.0, 0.0), (0.9, 0.02), (0.8, -0.02))


def fit(target, weight, importance, layout, search):
    reach = weight.amax(1).clamp(min=0) - weight.amin(1).clamp(max=0)
    row_scale = (reach * 1.1 / (2**layout.bits - 1)).bfloat16().float()
    arguments = [tensor.to(target.device) for tensor in (weight, importance, row_scale)]
    codes, groups, error = registry.resolve(target.backend, target.device).fit(*arguments, layout, search)
    packed = PackedWeight(layout, codes.cpu(), groups.cpu(), grid.encode_bfloat16(row_scale))
    packed.check_shapes()
    packed.check_values()
    return packed, error.cpu(), search_grids(weight, importance, row_scale, layout, search)[2]


@pytest.mark.parametrize("encoding", ["compact", "wide"])
@pytest.mark.parametrize("bits", WIDTHS)
def test_the_fit_is_as_good_as_the_reference_and_reports_its_error(target, bits, encoding):
    generator = torch.Generator().manual_seed(bits)
    for index, (group_size, k) in enumerate(zip(GROUP_SIZES, (100, 576, 300, 1000), strict=True)):
        weight = torch.randn(37, k, generator=generator) * torch.rand(37, 1, generator=generator).add(0.5)
        importance = torch.randn(37 if index % 2 else 1, k, generator=generator).exp()
        search = Search(STARTS, rounds=3, integer_centre=index == 2)
        packed, error, reference = fit(target, weight, importance, Layout(37, k, bits, group_size, encoding), search)
        actual = (importance * (decoded(packed) - weight).square()).sum(1)
        torch.testing.assert_close(error.sum(1), actual, rtol=0.002, atol=0)
        assert float(actual.sum()) == pytest.approx(float(reference.sum()), rel=0.01)
        if search.integer_centre:
            centre = grid.decode_groups(packed.groups, bits, packed.layout.wide)[1]
            assert torch.equal(centre, centre.round())


@pytest.mark.parametrize("bits", WIDTHS)
def test_degenerate_groups(target, bits):
    weight = torch.randn(5, 96, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1], weight[2], weight[3, :32] = 0, -0.37, weight[2] * 0.001 + 5, 0
    weight[4] *= 1e-8
    for encoding in ("compact", "wide"):
        packed, _, _ = fit(target, weight, torch.ones(1, 96), Layout(5, 96, bits, 32, encoding), Search(STARTS, 3))
        values = decoded(packed)
        assert not values[0].any()
        assert not values[3, :32].any()
        assert (values[4] - weight[4]).norm() < 2 * 2.0**-bits * weight[4].norm()
        torch.testing.assert_close(values[1:3], weight[1:3], rtol=0.001 if encoding == "wide" else 0.02, atol=0)
