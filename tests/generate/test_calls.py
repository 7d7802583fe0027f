"""Everything that `generate` offers keeps working on the faster paths."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, StaticCache, pipeline

from dynquant_hf import report
from dynquant_hf.generate.stretch import Stretch
from tests.generate.running import TOLERANCE, cache_of, check, decoder, errors, forced, generate, prompt
from tests.models import tiny_model, word_tokenizer
from tests.weights import relative_error

WINDOWS = {"head_dim": 32, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
PATHS = [("cpu", "fused step")] + [("cuda", "fused step"), ("cuda", "captured forward")] * torch.cuda.is_available()


@pytest.fixture(params=PATHS, ids=" ".join)
def served(request):
    """A model with a sliding and a full layer, and the path that it takes. The fused step has no ReLU."""
    device, path = request.param
    changes = {} if path == "fused step" else {"hidden_activation": "relu"}
    return decoder("gemma3_text", device, **WINDOWS | changes), path


def test_the_models_own_blocks_run_only_for_the_prompt(device, monkeypatch):
    model, calls = decoder(device=device), []
    block = type(model.model.layers[0])
    call = block.__call__
    monkeypatch.setattr(block, "__call__", lambda *args, **kwargs: calls.append(1) or call(*args, **kwargs))
    generate(model, prompt(model))  # compares the two paths
    for options, expected in (({}, 2), ({"disable_compile": True}, 16)):
        calls.clear()
        generate(model, prompt(model), **options)
        assert len(calls) == expected


def test_the_cache_grows_in_stretches(served, monkeypatch):
    model, path = served
    monkeypatch.setattr("dynquant_hf.generate.cache._MOST", 5)
    check(model, steps=21, path=path)


def test_a_large_limit_takes_no_memory(served):
    model, _ = served
    stop = [lambda ids, scores, **_: torch.full((len(ids),), ids.shape[1] > 9, device=ids.device)]
    result = generate(model, prompt(model), 10**7, stopping_criteria=stop)
    assert result.sequences.shape[1] == 10
    assert max(layer.keys.untyped_storage().nbytes() for layer in cache_of(result).layers) < 2**19


def test_sampling_processors_scores_and_a_streamer(served):
    (model, path), streamed = served, []

    class Streamer:
        put, end = staticmethod(streamed.append), staticmethod(lambda: streamed.append(None))

    options = {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "repetition_penalty": 1.3, "output_scores": True}
    torch.manual_seed(0)
    result = check(model, path=path, streamer=Streamer(), suppress_tokens=list(range(128)), **options)
    assert streamed.pop() is None
    assert torch.equal(torch.column_stack(streamed), result.sequences.cpu())
    assert (result.sequences[:, 6:] >= 128).all() and all(each[:, :128].isinf().all() for each in result.scores)
    torch.manual_seed(0)
    assert torch.equal(generate(model, prompt(model), suppress_tokens=list(range(128)), **options)[0], result[0])


def test_an_end_token_leaves_the_cache_as_the_plain_path_does(served):
    model, _ = served
    inputs, varied = prompt(model, 1), {"no_repeat_ngram_size": 1}
    end = int(generate(model, inputs, **varied).sequences[0, 10])
    result = generate(model, inputs, 20, eos_token_id=end, **varied)
    assert result.sequences.shape[1] == 11
    found, wanted = cache_of(result), cache_of(forced(model, inputs, result))
    assert type(found) is DynamicCache and found.get_seq_length() == wanted.get_seq_length() == 10
    for ours, theirs in zip(found.layers, wanted.layers, strict=True):
        assert type(ours) is type(theirs) and ours.keys.shape == theirs.keys.shape
        assert max(relative_error(ours.keys, theirs.keys), relative_error(ours.values, theirs.values)) < TOLERANCE


@pytest.mark.parametrize("kind", ["windowed", "whole", "static"])
def test_several_turns_on_the_callers_cache(served, kind):
    model, path = served
    if kind == "static":
        model.config.sliding_window = 64
    cache = {
        "windowed": DynamicCache(config=model.config),
        "whole": DynamicCache(),
        "static": StaticCache(config=model.config, max_cache_len=40),
    }[kind]
    inputs, lengths = prompt(model), []

    def watch(ids, scores):
        lengths.append(ids.shape[1] - int(cache.get_seq_length()))
        return scores

    for turn in range(3):
        result = check(model, inputs, 6, path, past_key_values=cache, logits_processor=[watch])
        assert cache_of(result) is cache and cache.get_seq_length() == result.sequences.shape[1] - 1
        ids = torch.cat([result.sequences, prompt(model, 2, 3, padded=False, seed=turn)["input_ids"]], dim=1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 9), value=1)
        inputs = {"input_ids": ids, "attention_mask": mask}
    assert lengths == [0] * 18


def test_a_returned_cache_is_never_written_to_again(served):
    model, _ = served
    cache = cache_of(generate(model, prompt(model)))
    before = copy.deepcopy(cache)
    generate(model, prompt(model, seed=1))
    assert all(torch.equal(a.keys, b.keys) for a, b in zip(cache.layers, before.layers, strict=True))


def test_an_interrupt_leaves_a_usable_cache(served):
    model, path = served
    cache = DynamicCache(config=model.config)

    def interrupt(ids, scores):
        if ids.shape[1] == 9:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        generate(model, prompt(model), past_key_values=cache, logits_processor=[interrupt])
    assert cache.get_seq_length() == cache.layers[1].keys.shape[2] == 9
    check(model, path=path)


def test_embeddings_as_input_and_several_answers(served):
    model, path = served
    inputs = prompt(model)
    embedded = {"inputs_embeds": model.get_input_embeddings()(inputs.pop("input_ids")).detach()}
    check(model, inputs | embedded, path=path)
    assert len(generate(model, prompt(model), do_sample=True, num_return_sequences=3).sequences) == 6
    assert "last call" not in report(model).generation


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")])
def test_any_mode_gives_the_same_tokens_as_before(served, mode):
    model, path = served
    with mode():
        check(model, path=path, tolerance=0.06)
    check(model, path=path)


def test_threads_get_what_they_would_get_alone(served):
    model, _ = served
    prompts = [prompt(model, 1 + seed % 3, 5 + seed, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda inputs: generate(model, inputs, 12), prompts))
    assert "last call" not in report(model).generation
    for inputs, result in zip(prompts, together, strict=True):
        assert errors(result, generate(model, inputs, 12)).max() < 1e-5


def test_the_tokenizer_that_stop_strings_need_is_no_obstacle(served):
    model, path = served
    check(model, path=path, tokenizer=word_tokenizer())


def test_a_pipeline(device, monkeypatch):
    commits = []
    monkeypatch.setattr(Stretch, "release", lambda stretch: commits.append(stretch.taken))
    writer = pipeline("text-generation", decoder(device=device), tokenizer=word_tokenizer(), device=device)
    assert writer("w5 w6 w7", max_new_tokens=6, do_sample=False)[0]["generated_text"].startswith("w5 w6 w7")
    assert commits == [5]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"disable_compile": True}, "disable_compile was set"),
        ({"num_beams": 2}, "it used beam search"),
        ({"prompt_lookup_num_tokens": 2}, "it used assisted decoding"),
        ({"output_attentions": True}, "output_attentions was set"),
        ({"output_hidden_states": True}, "output_hidden_states was set"),
        ({"use_cache": False}, "use_cache was off"),
    ],
)
def test_what_a_step_cannot_honour_takes_the_plain_path(device, options, reason):
    model = decoder(device=device, attention="eager")
    inputs = prompt(model, 1)
    result = generate(model, inputs, 4, **options)
    assert report(model).generation == f"fused step; the last call took the plain forward, because {reason}"
    assert torch.equal(result[0], generate(model, inputs, 4, **options | {"disable_compile": True})[0])
    check(model)


def test_a_float_model_is_left_alone(monkeypatch):
    model = tiny_model()
    monkeypatch.setattr("dynquant_hf.generate.loop.native_device", None)
    assert generate(model, prompt(model), 3, min_new_tokens=3).sequences.shape == (2, 9)
