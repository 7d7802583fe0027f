import warnings

import pytest
import torch

from dynquant_hf.calibrate.running import ProbeError, hold_out
from dynquant_hf.format import grid
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.plan.select import select
from dynquant_hf.refine.refinement import Refinement
from dynquant_hf.refine.regression import Samples
from dynquant_hf.refine.stack import Stack
from dynquant_hf.refine.sweep import Sweep
from tests.models import SIZES, load, logits, reload, token_ids

BEST = {"effort": "best", "target_bits": 3.5}
ONE_BLOCK = {"num_hidden_layers": 1}


def divergence(model, path):
    ids = token_ids(128, 32, seed=1).to(model.device)  # with few tokens, one changed routing decides
    wanted, found = (logits(each, ids).log_softmax(-1) for each in (reload(path), model))
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


def same(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def load_quietly(path, options, **kwargs):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(effort|probed)")
        return load(path, options=options, **kwargs)


def load_unrefined(path, options, monkeypatch):
    monkeypatch.setattr("dynquant_hf.quantize.tokens_wanted", lambda *_: None)
    return load(path, options=options)


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {}, {}),
        ("gpt2", {}, {"quantize_embeddings": True}),
        ("mixtral", {"output_router_logits": True}, {}),
        ("llama", ONE_BLOCK, {"portable": True, "effort": "fast"}),
        ("llama", ONE_BLOCK | {"attention_bias": True}, {"quantize_embeddings": True, "portable": True}),
        (
            "llama",
            ONE_BLOCK,
            {"calibration": [ids[: 20 + index % 3] for index, ids in enumerate(token_ids(64, 32).tolist())]},
        ),
    ],
)
def test_best_is_closer_to_the_original_than_fast(checkpoint, monkeypatch, family, changes, options):
    path = checkpoint(family, **changes)
    best, fast = load_quietly(path, BEST | options), load_unrefined(path, BEST | options, monkeypatch)
    assert divergence(best, path) < 0.9 * divergence(fast, path)
    for layer in packed_modules(best).values():
        layer.packed.check_values()
        if options.get("portable"):
            centre = grid.decode_groups(layer.groups, layer.bits, layer.layout.wide)[1]
            assert layer.col_scale is None and torch.equal(centre, centre.round())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_best_on_a_gpu_is_better_and_repeats(checkpoint, family, dtype):
    path, where = checkpoint(family), {"device_map": "cuda", "dtype": dtype}
    best, fast = load_quietly(path, BEST, **where), load(path, options=BEST | {"effort": "fast"}, **where)
    assert divergence(best, path) < 0.9 * divergence(fast, path)
    assert same(best, load(path, options=BEST, **where))


def test_best_repeats_exactly_in_any_mode(checkpoint):
    first, state = load(checkpoint(**ONE_BLOCK), options=BEST), torch.get_rng_state()
    with torch.inference_mode():
        assert same(first, load(checkpoint(**ONE_BLOCK), options=BEST))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_saved_model_can_be_refined(checkpoint, tmp_path):
    path = checkpoint(**ONE_BLOCK)
    load(path, options={"bits": 3, "calibration": None}).save_pretrained(tmp_path)
    model, original = reload(tmp_path), reload(path)
    before, targets = divergence(model, path), select(original, None, (), embeddings=False).targets
    with torch.no_grad():
        refinement = Refinement(model, targets, lambda target: target.arrange(original.get_parameter(target.key)))
        assert len(refinement.run(list(token_ids(48, 32, seed=2)))) == len(targets)
    assert divergence(model, path) < 0.9 * before


def test_a_refinement_that_harms_held_out_text_is_dropped(checkpoint, monkeypatch):
    fit = Samples.fit
    monkeypatch.setattr(Samples, "fit", lambda self, weight, *rest: fit(self, -weight, *rest))
    with pytest.warns(UserWarning, match="held-out text no better"):
        model = load(checkpoint(**ONE_BLOCK), options=BEST)
    fast = load(checkpoint(**ONE_BLOCK), options=BEST | {"effort": "fast"})
    assert divergence(model, checkpoint(**ONE_BLOCK)) < 1.2 * divergence(fast, checkpoint(**ONE_BLOCK))


def test_it_says_once_where_it_cannot_apply(checkpoint, monkeypatch):
    def refuse(*_):
        raise ProbeError("no blocks")

    monkeypatch.setattr(Stack, "find", refuse)
    for options, cause in (({}, "no blocks"), ({"calibration": None}, "calibration=None")):
        with pytest.warns(UserWarning, match=f'effort="best" does not apply.*{cause}') as said:
            load(checkpoint(**ONE_BLOCK), options=BEST | options)
        assert sum("effort" in str(each.message) for each in said) == 1


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {}, {"o_proj": 1, "down_proj": 1}),
        ("granite", {"residual_multiplier": 0.25}, {"o_proj": 0.25, "down_proj": 0.25}),
        ("gemma2", {"head_dim": 32}, {}),  # normalises each output before adding it
    ],
)
def test_layers_that_add_to_the_hidden_state_are_found(checkpoint, monkeypatch, family, changes, expected):
    monkeypatch.setitem(SIZES, family, SIZES["llama"])
    model = load(checkpoint(family, **changes), options={"calibration": None})
    layers = {name: layer for name, layer in packed_modules(model).items() if ".0." in name}
    with torch.no_grad():
        stack = Stack.find(model, layers, token_ids(1))
        found = Sweep(stack, [stack.enter(token_ids())], [], {})._find_writers(0, layers)
    assert {name.split(".")[-1]: gain for name, gain in found.items()} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("lengths", [[2], [100], [5, 300], [16] * 40, [256] * 100])
def test_held_out_text_is_disjoint_and_never_empty(lengths):
    fitting, judging = hold_out(list(torch.arange(sum(lengths)).split(lengths)))
    assert torch.equal(torch.cat(fitting + judging), torch.arange(sum(lengths)))
    assert min(map(len, fitting)) > 0 and 0 < sum(map(len, judging)) <= 1024
