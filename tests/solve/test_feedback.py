import pytest
import torch

from dynquant_hf.format import Layout, grid, trellis
from dynquant_hf.solve.balance import balance_columns, profile_weight
from dynquant_hf.solve.feedback import fit_with_feedback
from dynquant_hf.solve.fit import fit_weight, full_search
from tests.weights import decoded, relative_error

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


def problem(layout, tokens=1024, device="cpu"):
    """A weight, and inputs that are correlated and of very unequal sizes."""
    generator = torch.Generator().manual_seed(0)
    e, n, k = layout.experts, layout.out_features, layout.in_features

    def normal(*shape):
        return torch.randn(e, *shape, generator=generator).to(device)

    x = (normal(tokens, 8) @ normal(8, k) + normal(tokens, k)) * normal(1, k).exp()
    return normal(n, k) * 0.02, x


def output_error(fit, weight, x):
    return relative_error(x @ decoded(fit.weight).view_as(weight).mT, x @ weight.mT)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "layout",
    [
        Layout(48, 256, 4, 32, has_col_scale=True),
        Layout(48, 200, 3, 64),
        Layout(48, 300, 2, 128, "wide", has_col_scale=True),
        Layout(48, 300, 5, -1),
        Layout(48, 90, 6, -1),
        Layout(24, 100, 8, 32, has_col_scale=True, experts=3),
    ],
    ids=str,
)
def test_feedback_beats_the_plain_fit(layout, device):
    weight, x = problem(layout, device=device)
    hessian = x.mT @ x
    fit = fit_with_feedback(weight, hessian, layout)
    fit.weight.check_shapes()
    fit.weight.check_values()
    balance = balance_columns(profile_weight(weight).col_rms, x.square().mean(1), layout.has_col_scale)
    assert output_error(fit, weight, x) < 0.8 * output_error(fit_weight(weight, layout, balance), weight, x)
    assert torch.equal(hessian, x.mT @ x)
    size = x.square().mean(1, keepdim=True)
    size = (size / size.mean(2, keepdim=True)).sqrt()
    assert fit.error == pytest.approx(
        relative_error(decoded(fit.weight).view_as(weight) * size, weight * size), rel=0.1
    )


@pytest.mark.parametrize("kind", ["zero", "one token", "dead inputs", "indefinite", "huge"])
def test_a_singular_hessian_still_gives_a_good_weight(kind):
    layout = Layout(32, 128, 4, 32, has_col_scale=True)
    weight, x = problem(layout, tokens=1 if kind == "one token" else 64)
    x = x.sign() * {"zero": 0, "dead inputs": torch.arange(128) % 2, "huge": 1e15}.get(kind, 1)
    hessian = x.mT @ x
    if kind == "indefinite":
        hessian[0, 0, 1] = hessian[0, 1, 0] = 1000
    assert relative_error(decoded(fit_with_feedback(weight, hessian, layout).weight), weight[0]) < 0.2


def test_zero_rows_stay_zero_and_centres_can_be_integers():
    layout = Layout(32, 128, 4, 32)
    weight, x = problem(layout)
    weight[0, 3] = 0
    packed = fit_with_feedback(weight, x.mT @ x, layout, search=full_search(4, integer_centre=True)).weight
    centre = grid.decode_groups(packed.groups, 4, wide=False)[1]
    assert torch.equal(centre, centre.round())
    assert not decoded(packed)[3].any()


def test_bad_hessians_are_refused():
    layout = Layout(32, 64, 4, 32)
    weight, _ = problem(layout)
    with pytest.raises(ValueError, match="not finite"):
        fit_with_feedback(weight, torch.full((1, 64, 64), torch.nan), layout)
    with pytest.raises(ValueError, match="do not fit"):
        fit_with_feedback(weight, torch.eye(64), layout)


def test_a_pull_moves_the_outputs_to_those_wanted(monkeypatch):
    layout = Layout(40, 96, 8, 32, has_col_scale=True, experts=2)
    weight, x = problem(layout)
    wanted = weight + 0.3 * weight.roll(1, 1)
    pull = (wanted - weight) @ x.mT @ x
    fit = fit_with_feedback(weight, x.mT @ x, layout, shrink=0.01, pull=pull)
    assert output_error(fit, wanted, x) < 0.02 < 0.2 < fit.error
    monkeypatch.setattr("dynquant_hf.solve.feedback._SLAB", 16 * 2 * 96)
    in_slabs = fit_with_feedback(weight, x.mT @ x, layout, shrink=0.01, pull=pull)
    assert relative_error(decoded(in_slabs.weight), decoded(fit.weight)) < 0.002


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("layout", [Layout(64, 4096, 4, 64), trellis.layout_of(64, 4096, 4)], ids=["affine", "trellis"])
def test_a_fit_holds_few_copies_of_its_hessian(layout):
    weight, x = problem(layout, device="cuda")
    hessian = x.mT @ x
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fit_with_feedback(weight, hessian, layout)
    assert torch.cuda.max_memory_allocated() - before < 3 * hessian.nbytes
