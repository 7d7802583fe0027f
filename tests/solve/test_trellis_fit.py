from dataclasses import replace

import pytest
import torch

from dynquant_hf.format import Layout, trellis
from dynquant_hf.format.rotation import rotate_
from dynquant_hf.solve import trellis as solver
from dynquant_hf.solve.balance import profile_weight
from dynquant_hf.solve.feedback import SOLVERS, fit_uncorrelated, fit_with_feedback
from tests.weights import decoded


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def fitted(weight, layout, energy=None):
    energy = torch.ones(layout.experts, layout.in_features) if energy is None else energy
    balance = SOLVERS[layout.encoding].balance(profile_weight(weight).col_rms, energy, layout)
    fit = fit_uncorrelated(weight, layout, balance)
    fit.weight.check_values()
    return fit, decoded(fit.weight).view_as(weight) - weight


@pytest.mark.parametrize(("bits", "ceiling"), [(2, 0.078), (3, 0.0203), (4, 0.0053), (5, 0.0014), (6, 0.00038)])
def test_gaussian_weights_have_the_error_that_the_plan_expects(bits, ceiling):
    weight = randn(1, 64, 1024)
    fit, error = fitted(weight, trellis.layout_of(64, 1024, bits))
    assert 4.0**-bits < error.square().mean() < ceiling
    assert fit.error**2 == pytest.approx(float(error.square().mean()), rel=0.03)
    expected = solver.expected_error(rotate_(weight), torch.ones(1024), bits)
    assert expected.mean() / 1024 == pytest.approx(fit.error**2, rel=0.06)


@pytest.mark.parametrize("k", [1, 2, 31, 96, 97, 161, 300])
def test_any_shape_is_fitted_and_zeros_stay_zeros(k):
    weight = randn(3, 40, k) * torch.tensor([1e-12, 1.0, 1e12])[:, None, None]
    weight[:, 1] = 0
    _, error = fitted(weight, trellis.layout_of(40, k, 5, experts=3))
    assert not error[:, 1].any()
    assert (error.double().norm(dim=(1, 2)) < (0.2 if k < 31 else 0.07) * weight.double().norm(dim=(1, 2))).all()


def test_rows_whose_weight_lies_in_one_transform_are_not_clipped():
    weight = randn(1, 32, 8, 256) * (1 + 20 * torch.eye(8).repeat(4, 1))[..., None]
    weight = weight.flatten(2)
    _, error = fitted(weight, trellis.layout_of(32, 2048, 4))
    assert error.norm() < 0.17 * weight.norm()  # scaled by their root mean square, they lose a third


@pytest.mark.parametrize(("outlier", "ceiling"), [(1e2, 1.2), (1e5, 2.5), (1e10, 2e5)])
def test_a_huge_input_costs_far_less_than_its_energy(outlier, ceiling):
    weight, energy = randn(1, 64, 576), torch.ones(1, 576)
    energy[0, 500] = outlier
    _, error = fitted(weight, trellis.layout_of(64, 576, 4), energy)
    assert (error.square() * energy).mean() < 0.005 * ceiling


def test_correlated_inputs_give_less_output_error_than_affine_of_more_bytes():
    weight, x = randn(1, 128, 320), randn(2000, 320, seed=1) @ (randn(320, 320, seed=2) / torch.arange(1, 321)[:, None])
    hessian, layouts = (x.T @ x)[None], (trellis.layout_of(128, 320, 3), Layout(128, 320, 3, 64, has_col_scale=True))
    ours, affine = (decoded(fit_with_feedback(weight, hessian, each, shrink=0.02).weight) for each in layouts)
    blind = fitted(weight, layouts[0])[1][0]
    assert ((ours - weight[0]) @ x.T).norm() < ((affine - weight[0]) @ x.T).norm()
    assert ((ours - weight[0]) @ x.T).norm() < 0.6 * (blind @ x.T).norm()


def test_a_pull_moves_the_fit_to_the_wanted_outputs():
    weight, x = randn(1, 32, 200), randn(900, 200, seed=1) * randn(200, seed=2).exp()
    wanted = weight + 0.3 * randn(1, 32, 200, seed=3)
    hessian, layout = (x.T @ x)[None], trellis.layout_of(32, 200, 6)
    fit = fit_with_feedback(weight, hessian, layout, shrink=0.0, pull=(wanted - weight) @ hessian)
    assert ((decoded(fit.weight) - wanted[0]) @ x.T).norm() < 0.05 * (wanted[0] @ x.T).norm()


@pytest.mark.parametrize("change", [{"bits": 8}, {"group_size": 64}, {"has_col_scale": False}, {"has_perm": True}])
def test_what_only_affine_has_is_refused(change):
    with pytest.raises(ValueError, match=f"for the trellis encoding, {next(iter(change))}="):
        replace(trellis.layout_of(8, 64, 4), **change)
