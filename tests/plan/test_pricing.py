import pytest

from dynquant_hf.kernels.cpu import CpuBackend
from dynquant_hf.plan import pricing
from dynquant_hf.plan.recipe import recipe_of
from tests.models import load, tiny_model


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_layers_that_are_priced_together_get_their_own_prices_from_fewer_fits(tmp_path, monkeypatch, family):
    model = tiny_model(family)
    model.model.layers[0].self_attn.o_proj.weight.data += 1  # this one is also offered wide groups
    model.save_pretrained(tmp_path)
    fit, calls = CpuBackend.fit, []
    monkeypatch.setattr(CpuBackend, "fit", lambda *arguments: calls.append(1) or fit(*arguments))

    def priced():
        calls.clear()
        prices = recipe_of(load(tmp_path, options={"overrides": {"v_proj": 6}})).prices
        return {(name, each.layout): each.loss for name, options in prices.items() for each in options}, len(calls)

    together, few = priced()
    monkeypatch.setattr(pricing, "_CPU_BATCH", 1)
    alone, many = priced()
    assert list(together) == list(alone) and together == pytest.approx(alone, rel=1e-6, abs=0)
    assert any(layout.wide for _, layout in together) and few < 0.6 * many
