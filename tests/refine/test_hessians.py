import pytest
import torch

from dynquant_hf.calibrate.running import ProbeError
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.refine.hessians import collect_hessians
from dynquant_hf.refine.stack import Stack
from tests.models import load, logits, token_ids
from tests.weights import relative_error


def direct_hessians(model, layers, ids):
    found = {}

    def record(layer, args):
        x = args[0].flatten(0, -2)
        parts = [x[(args[1] == e).any(1)] for e in range(layer.layout.experts)] if len(args) > 1 else [x]
        found[layer] = torch.stack([part.T @ part for part in parts])

    hooks = [layer.register_forward_pre_hook(record) for layer in layers.values()]
    logits(model, ids)
    for hook in hooks:
        hook.remove()
    return {name: found[layer] for name, layer in layers.items()}


def assert_hessians_are_right(model):
    layers, ids = packed_modules(model) | {"lm_head": model.lm_head}, token_ids(4)
    before, expected = logits(model), direct_hessians(model, layers, ids)
    found = dict(collect_hessians(model, layers, list(ids)))
    assert found.keys() == expected.keys()
    assert max(relative_error(found[name], expected[name]) for name in found) < 1e-4
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_hessians_by_blocks_equal_those_of_one_pass(checkpoint, family):
    model = load(checkpoint(family), options={"calibration": None})
    assert len(Stack.find(model, packed_modules(model), token_ids(1)).blocks) == 2
    assert_hessians_are_right(model)


def test_blocks_that_form_no_chain_are_noticed(checkpoint):
    model = load(checkpoint(), options={"calibration": None})
    model.model.layers.append(model.model.layers[0])
    model.config.num_hidden_layers = 3
    with pytest.raises(ProbeError, match="run once"):
        Stack.find(model, packed_modules(model), token_ids(1))


def test_whole_passes_stand_in_for_blocks(checkpoint, monkeypatch):
    def refuse(*_):
        raise ProbeError

    monkeypatch.setattr(Stack, "find", refuse)
    assert_hessians_are_right(load(checkpoint(), options={"calibration": None}))
