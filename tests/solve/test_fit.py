import pytest
import torch

from dynquant_hf.format import Layout
from dynquant_hf.solve.balance import balance_columns, profile_weight
from dynquant_hf.solve.fit import fit_alone, fit_weight
from tests.weights import decoded, relative_error

# For Gaussian weights in groups of 32.
CEILINGS = {2: 0.31, 3: 0.147, 4: 0.071, 5: 0.035, 6: 0.0178, 8: 0.0047}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("bits", CEILINGS)
def test_each_width_meets_its_error_ceiling(bits):
    weight = normal(1, 64, 256)
    fit = fit_alone(weight, bits, 32)
    assert relative_error(decoded(fit.weight), weight[0]) == pytest.approx(fit.error, rel=1e-3)
    assert fit.error < CEILINGS[bits]


def test_weights_far_from_zero_get_the_wide_encoding():
    weight = normal(1, 32, 64) * 0.01 + 1
    fit = fit_alone(weight, 4, 32)
    assert fit.weight.layout.wide and relative_error(decoded(fit.weight) - 1, weight[0] - 1) < 0.1


def test_a_column_scale_saves_small_columns():
    weight = normal(1, 128, 128) * 30.0 ** (torch.arange(128) % 2)
    assert relative_error(decoded(fit_alone(weight, 4, 32).weight)[:, ::2], weight[0, :, ::2]) < 0.08


@pytest.mark.parametrize("scaled", [False, True])
def test_columns_with_large_inputs_get_small_errors(scaled):
    weight, energy = normal(1, 128, 128), torch.ones(1, 128)
    energy[0, ::32] = 1000
    balance = balance_columns(profile_weight(weight).col_rms, energy, scaled)
    error = (
        decoded(fit_weight(weight, Layout(128, 128, 4, 32, has_col_scale=scaled), balance).weight) - weight[0]
    ) ** 2
    assert error[:, ::32].mean() < 0.1 * error.mean()


def test_a_weight_that_is_not_finite_is_refused():
    weight = normal(1, 8, 32)
    weight[0, 5, 3] = torch.inf
    with pytest.raises(ValueError, match="row 5"):
        fit_alone(weight, 4, 32)
