import logging

import pytest
import torch
from transformers import AutoModelForMaskedLM, BertConfig

from dynquant_hf import DynQuantConfig
from dynquant_hf.calibrate.running import ProbeError
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.quantize import suggest_trellis
from dynquant_hf.refine import refinement
from dynquant_hf.refine.regression import Samples
from dynquant_hf.refine.stack import Stack
from tests.models import load, logits, reload, tiny_model
from tests.refine.test_refine import ONE_BLOCK, divergence, load_quietly, same

TRELLIS = {"encoding": "trellis", "target_bits": 3.5}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
pytestmark = pytest.mark.filterwarnings("ignore:The quantized model may be far")


def encodings(model):
    return {name: layer.layout.encoding for name, layer in packed_modules(model).items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("mixtral", {}), ("gpt2", {"calibration": None, "target_bits": 4.5})]
)
def test_a_trellis_is_closer_than_affine_within_the_same_budget(checkpoint, family, options, device):
    path, options = checkpoint(family, **ONE_BLOCK), TRELLIS | options
    ours = load_quietly(path, options, device_map=device)
    affine = load(path, options=options | {"encoding": "affine"}, device_map=device)
    layers = packed_modules(ours).values()
    assert 8 * sum(each.nbytes for each in layers) <= options["target_bits"] * sum(e.layout.numel for e in layers)
    assert "trellis" in encodings(ours).values()
    assert divergence(ours, path) < 0.95 * divergence(affine, path)


@pytest.mark.parametrize("device", DEVICES)
def test_best_improves_a_trellis_and_repeats(checkpoint, device):
    path, where = checkpoint(**ONE_BLOCK), {"device_map": device}
    options = {"encoding": "trellis", "bits": 3}  # a budget would be shared out differently after a longer probe
    best, fast = (load_quietly(path, options | {"effort": effort}, **where) for effort in ("best", "fast"))
    assert divergence(best, path) < 0.9 * divergence(fast, path)
    assert same(best, load(path, options=options | {"effort": "best"}, **where))


@pytest.mark.parametrize(("family", "encoding"), [("gpt2", "affine"), ("mixtral", "trellis")])
def test_distillation_mends_scales_that_are_off(checkpoint, monkeypatch, family, encoding):
    fit, path = Samples.fit, checkpoint(family, **ONE_BLOCK)
    options, distil = {"encoding": encoding, "bits": 4, "effort": "best"}, refinement.distil

    def enlarged(model, errors, *rest):
        return distil(model, dict.fromkeys(errors, 4.0), *rest)

    def unchanged(model, errors, *_):
        return {name: model.get_submodule(name).packed for name in errors}

    monkeypatch.setattr(Samples, "fit", lambda self, weight, *rest: fit(self, 0.9 * weight, *rest))
    monkeypatch.setattr(refinement.Refinement, "_judge", lambda *_: True)
    found = []
    for each in (enlarged, unchanged):
        monkeypatch.setattr(refinement, "distil", each)
        found.append(load(path, options=options))
    assert divergence(found[0], path) < 0.8 * divergence(found[1], path)
    for layer in packed_modules(found[0]).values():
        layer.packed.check_values()


def test_stages_that_harm_held_out_text_are_dropped(checkpoint, monkeypatch):
    path, fit, distil = checkpoint(**ONE_BLOCK), Samples.fit, refinement.distil
    monkeypatch.setattr(Samples, "fit", lambda self, weight, *rest: fit(self, weight * (not self.wanted), *rest))
    monkeypatch.setattr(
        refinement, "distil", lambda model, names, *rest: distil(model, dict.fromkeys(names, 99), *rest)
    )
    best = load_quietly(path, TRELLIS | {"effort": "best"})
    assert divergence(best, path) < 1.2 * divergence(load(path, options=TRELLIS), path)


def test_tables_and_eight_bits_are_affine(checkpoint):
    options = {"encoding": "trellis", "bits": 4, "quantize_embeddings": True, "overrides": {"v_proj": 8}}
    found = encodings(load(checkpoint(**ONE_BLOCK), options=options))
    affine = {name.split(".")[-1] for name, encoding in found.items() if encoding != "trellis"}
    assert affine == {"embed_tokens", "lm_head", "v_proj"}


def test_a_layer_that_rotation_does_not_suit_is_affine(tmp_path):
    model = tiny_model(intermediate_size=2048, **ONE_BLOCK)
    down = model.model.layers[0].mlp.down_proj.weight.data.view(128, 8, 256)
    down *= torch.eye(8).repeat(16, 1)[..., None] * 3 + 0.03
    model.save_pretrained(tmp_path)
    layers = packed_modules(load(tmp_path, options=TRELLIS | {"calibration": None}))
    affine = [name for name, layer in layers.items() if layer.layout.encoding != "trellis" and layer.bits < 8]
    assert affine == ["model.layers.0.mlp.down_proj"]


def test_an_encoder_takes_it_too(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "max_position_embeddings": 32}
    AutoModelForMaskedLM.from_config(BertConfig(vocab_size=256, **sizes, **ONE_BLOCK)).save_pretrained(tmp_path)
    original = logits(reload(tmp_path, AutoModelForMaskedLM))
    ours, affine = (
        load(tmp_path, AutoModelForMaskedLM, TRELLIS | {"encoding": each}) for each in ("trellis", "affine")
    )
    assert torch.dist(logits(ours), original) < torch.dist(logits(affine), original)


def test_it_warns_where_feedback_has_no_inputs_to_go_by(checkpoint, monkeypatch):
    def refuse(*_):
        raise ProbeError("no blocks")

    monkeypatch.setattr(Stack, "find", refuse)
    with pytest.warns(UserWarning, match="trellis weights cannot be refined.*no blocks"):
        model = load(checkpoint(**ONE_BLOCK), options=TRELLIS)
    assert "trellis" in encodings(model).values()


@pytest.mark.parametrize("option", [{"group_size": 64}, {"group_size": -1}, {"portable": True}, {"bits": 8}])
def test_options_that_need_affine_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.* needs the affine encoding"):
        DynQuantConfig(encoding="trellis", **option)


def test_a_small_budget_says_once_what_a_trellis_would_gain(checkpoint, caplog):
    def hints(**options):
        caplog.clear()
        load(checkpoint(**ONE_BLOCK), options={"calibration": None} | options)
        return caplog.text.count('encoding="trellis"')

    suggest_trellis.cache_clear()
    caplog.set_level(logging.INFO, "dynquant_hf")
    assert hints() == hints(target_bits=4) == hints(**TRELLIS) == hints(bits=3, group_size=32) == 0
    assert (hints(target_bits=3.5), hints(bits=3)) == (1, 0)
