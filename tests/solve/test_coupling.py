import pytest
import torch

from dynquant_hf.format import Layout
from dynquant_hf.solve.coupling import couple_rows, gradient_products
from dynquant_hf.solve.feedback import fit_with_feedback
from tests.solve.test_feedback import DEVICES, problem
from tests.weights import decoded


def gradients(outputs, mixtures):
    generator = torch.Generator().manual_seed(1)
    noise, causes, mixing = (
        torch.randn(shape, generator=generator) for shape in ((2048, outputs), (2048, mixtures), (mixtures, outputs))
    )
    return causes @ mixing + 0.3 * noise


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("outputs", [64, 200])
def test_rows_make_up_for_each_other(outputs, device):
    layout, grad = Layout(outputs, 64, 4, 32), gradients(outputs, 4).to(device)
    weight, x = problem(layout, device=device)
    coupling = couple_rows(gradient_products(grad), outputs)
    assert sorted(torch.cat(coupling.turns).tolist()) == list(range(outputs))

    def loss(coupling):
        error = decoded(fit_with_feedback(weight, x.mT @ x, layout, coupling=coupling).weight) - weight[0]
        return (grad @ error @ x[0].T).square().sum()

    assert loss(coupling) < 0.6 * loss(None)


def test_unrelated_or_unused_outputs_are_not_coupled():
    assert couple_rows(gradient_products(gradients(200, 0)), 200) is None
    assert couple_rows(gradient_products(torch.zeros(8, 200)), 200) is None
