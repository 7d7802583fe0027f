"""A model that a released version pickled with `torch.save` still works. The files come from `write_pickle.py`."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from dynquant_hf import report
from tests.models import logits, reload, tiny_model, token_ids
from tests.released.write import fingerprint
from tests.released.write_pickle import SIZES
from tests.weights import relative_error

PICKLE = Path(__file__).parent / "pickled/0.1.0.pt"


def unpickle():
    """transformers' own modules gain attributes between its versions, so they get those. Ours get no such help."""
    model = torch.load(PICKLE, weights_only=False)
    for name, new in tiny_model("mixtral", **SIZES).named_modules():
        if type(old := model.get_submodule(name)) is type(new):
            vars(old).update(vars(new) | vars(old))
    return model


def test_a_pickled_model_gives_the_same_logits_and_saves_again(tmp_path):
    model = unpickle()
    expected, found = load_file(PICKLE.with_suffix(".expected")), fingerprint(model)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert relative_error(found[name], values) < 1e-4, name
    assert model.generate(token_ids(1, 2), min_new_tokens=2, max_new_tokens=2).shape == (1, 4)
    assert all(0 < layer.error < 1 for layer in report(model).layers)
    model.save_pretrained(tmp_path)
    again = reload(tmp_path)
    assert torch.equal(logits(again), logits(model))
    assert report(again).float_layers == report(model).float_layers
