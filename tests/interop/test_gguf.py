"""Every file is loaded with llama.cpp, and its tokens and logits are compared with transformers'."""

import copy
import importlib.util
import sys
import warnings
from contextlib import closing

import pytest
import torch
from tokenizers import normalizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from dynquant_hf import export, merge_lora
from dynquant_hf.calibrate.running import kl_divergence
from dynquant_hf.exporting import to_gguf
from dynquant_hf.interop.gguf import library
from tests.interop.vocabularies import SIZE, TEMPLATE, texts, tiny_tokenizer
from tests.lora.adapters import adapt, lora
from tests.models import amplify_mlp, load, logits, reload, token_ids, word_tokenizer

needs_llama = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("gguf", "llama_cpp"))), reason="needs the gguf extra"
)
pytestmark = pytest.mark.filterwarnings("error::UserWarning:dynquant_hf.(interop|exporting)")

PLAIN, IDS = {"calibration": None, "bits": 4}, token_ids(1, 48)
SMALL = {
    "vocab_size": SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 20.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}


def longrope(size, **more):
    factors = {"short_factor": [1.0 + index for index in range(size)], "long_factor": [9.0] * size}
    return {"rope_type": "longrope", "original_max_position_embeddings": 512, "rope_theta": 100.0, **factors, **more}


FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "tied": ("llama", {"tie_word_embeddings": True, "intermediate_size": 72}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32, "rope_theta": 500.0}}),
    "linear": ("llama", {"rope_parameters": LINEAR}),
    "yarn": ("llama", {"rope_parameters": YARN | {"attention_factor": 1.4}}),
    "longrope": ("llama", {"rope_parameters": longrope(8, factor=4.0)}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma2": (
        "gemma2",
        GEMMA | {"num_hidden_layers": 2, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 6, "initializer_range": 0.05}
        | {
            "rope_parameters": {
                "full_attention": LINEAR,
                "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
            }
        },
    ),
    "phi3": (
        "phi3",
        {"rope_parameters": longrope(6, partial_rotary_factor=0.75), "original_max_position_embeddings": 512},
    ),
    "granite": ("granite", GRANITE),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "initializer_range": 0.1}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
}


def saved(folder, config, auto=AutoModelForCausalLM):
    """Norms and biases are random too, so that leaving one out shows."""
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn(parameter.shape)
    model.save_pretrained(folder / "float")
    tiny_tokenizer().save_pretrained(folder / "float")
    return model


def small(family="llama", **changes):
    return AutoConfig.for_model(family, **copy.deepcopy(SMALL | changes))


def packed(folder, config=None, options=PLAIN):
    original = saved(folder, config or small())
    return original, load(folder / "float", options=options, attn_implementation="eager")


def error(file, expected):
    """At the ninth decile of positions, because a rounding may send a token to another expert."""
    found = library.logits_of(file, IDS)
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.9))


def fields(file):
    reader = library.require("gguf").GGUFReader(file)
    kinds = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    return kinds, lambda key: reader.fields[key].contents()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its rows are long enough for every type."""
    config = small(hidden_size=256, intermediate_size=256, initializer_range=0.05, max_position_embeddings=48)
    return packed(tmp_path_factory.mktemp("gguf"), config, {})


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return packed(tmp_path_factory.mktemp("gguf"), small(max_position_embeddings=16))[1]


@needs_llama
def test_a_trellis_gets_the_room_that_its_accuracy_needs(tmp_path, monkeypatch):
    monkeypatch.setattr("dynquant_hf.exporting.run.own_check_text", lambda _: [IDS[0]])
    config = small(hidden_size=256, intermediate_size=256, initializer_range=0.05)
    _, model = packed(tmp_path, config, PLAIN | {"encoding": "trellis"})
    found = export(model, tmp_path / "model.gguf", calibration=[IDS[0]])
    assert found.base and not found.exact and found.kl < 1.2 * found.model_kl
    kinds = fields(tmp_path / "model.gguf")[0]
    assert {"Q5_K", "Q6_K"} & {kind for name, kind in kinds.items() if name.startswith("blk.")}


@needs_llama
@pytest.mark.parametrize("case", FAMILIES)
def test_llama_cpp_computes_the_same(case, tmp_path, monkeypatch):
    """With its weights left in float32, so that the smallest mistake shows."""
    monkeypatch.setattr(to_gguf, "choose_kinds", lambda matrices, *_: {entry.name: "F32" for entry in matrices})
    monkeypatch.setattr("dynquant_hf.exporting.run.own_check_text", lambda _: [IDS[0]])  # sampling is slow
    original, model = packed(tmp_path, small(FAMILIES[case][0], **FAMILIES[case][1]))
    report = export(model, tmp_path / "model.gguf", calibration=None)
    assert error(tmp_path / "model.gguf", logits(original, IDS)) < 0.005
    assert report.kl < report.model_kl / 100


@needs_llama
@pytest.mark.parametrize("case", ["tied", "gemma2", "phi3", "mixtral"])
def test_quantized_files_are_close(case, tmp_path):
    original, model = packed(tmp_path, small(FAMILIES[case][0], **FAMILIES[case][1]))
    report = export(model, tmp_path / "model.gguf", bits=5, calibration=token_ids(8, 48, seed=1))
    assert report.kl < 0.7 * report.model_kl
    assert error(tmp_path / "model.gguf", logits(original, IDS)) < 0.25


@needs_llama
def test_a_vision_model_gives_its_decoder(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small("gemma3_text", **GEMMA, max_position_embeddings=48)
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision | {"image_size": 16, "patch_size": 8}, mm_tokens_per_image=4
    )
    original = saved(tmp_path, config, AutoModelForImageTextToText)
    with pytest.warns(UserWarning, match="only the text decoder"):
        export(load(tmp_path / "float", AutoModelForImageTextToText, PLAIN), tmp_path / "model.gguf", bits=8)
    assert error(tmp_path / "model.gguf", logits(original, IDS)) < 0.05


@needs_llama
def test_a_sliding_window_limits_the_context(tmp_path):
    with pytest.warns(UserWarning, match="sliding window"):
        export(packed(tmp_path, small("mistral", sliding_window=8, max_position_embeddings=16))[1], tmp_path / "a.gguf")
    assert fields(tmp_path / "a.gguf")[1]("llama.context_length") == 8


@needs_llama
@pytest.mark.parametrize("kind", ["llama3", "qwen", "smollm", "gpt2", "gemma", "llama2", "mistral", "phi3"])
def test_llama_cpp_tokenizes_the_same(tiny, tmp_path, kind):
    tokenizer = tiny_tokenizer("llama2", strip=True) if kind == "phi3" else tiny_tokenizer(kind)
    with pytest.warns(UserWarning, match="right for chats") if kind == "mistral" else warnings.catch_warnings():
        export(tiny, tmp_path / "model.gguf", tokenizer=tokenizer, calibration=None)
    messages = [{"role": "user", "content": "the <think> cat 2024"}, {"role": "assistant", "content": "It's é"}]
    chat, llama_cpp = tokenizer.apply_chat_template(messages, tokenize=False), library.require("llama_cpp")
    with closing(llama_cpp.Llama(str(tmp_path / "model.gguf"), n_ctx=16, verbose=False)) as engine:
        assert engine.metadata["tokenizer.chat_template"] == TEMPLATE
        assert engine.tokenize(chat.encode(), False, special=True) == tokenizer.encode(chat, add_special_tokens=False)
        for text in texts(50, seed=1):
            assert engine.tokenize((" " * (kind == "mistral") + text).encode()) == tokenizer.encode(text)
            assert engine.detokenize(tokenizer.encode(text, add_special_tokens=False)).decode().lstrip() == text
        vocabulary = llama_cpp.llama_model_get_vocab(engine.model)
        stops = [
            llama_cpp.llama_vocab_is_eog(vocabulary, tokenizer.vocab[text]) for text in ("</s>", "<|over|>", "<|turn|>")
        ]
        assert stops == [True, True, False]


@needs_llama
def test_stop_tokens_that_the_file_has_no_room_for_can_be_stopped_at(tiny, tmp_path):
    model, tokenizer, llama_cpp = copy.deepcopy(tiny), tiny_tokenizer(), library.require("llama_cpp")
    tokenizer.add_tokens(["<|a|>", "<|b|>"], special_tokens=True)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<|a|>", "<|b|>", "<think>"])
    _, special, plain = model.generation_config.eos_token_id
    with pytest.warns(UserWarning, match=rf"Stop at their ids, \[{special}, {plain}\], or give them as stop strings"):
        export(model, tmp_path / "model.gguf", tokenizer=tokenizer, calibration=None)
    with closing(llama_cpp.Llama(str(tmp_path / "model.gguf"), n_ctx=16, verbose=False)) as engine:

        def stops(token, **how):
            answer = engine("the", max_tokens=3, temperature=0, logit_bias={token: 1000}, **how)
            return answer["choices"][0]["finish_reason"] == "stop"

        by_id = llama_cpp.StoppingCriteriaList([lambda ids, _: ids[-1] in (special, plain)])
        assert all(stops(token, stopping_criteria=by_id) and not stops(token) for token in (special, plain))
        assert stops(plain, stop=["<think>"]) and not stops(special, stop=["<|b|>"])
        assert engine.detokenize([special], special=True) == b"<|b|>"


@needs_llama
def test_a_model_that_overflows_is_exported_without_the_probe_or_in_another_dtype(tmp_path):
    original = saved(tmp_path, small(max_position_embeddings=16))
    amplify_mlp(original, 300)
    original.save_pretrained(tmp_path / "float")
    half, wide = (load(tmp_path / "float", options=PLAIN, dtype=dtype) for dtype in (torch.float16, torch.bfloat16))
    with pytest.raises(ValueError, match=r"cannot be probed.*torch\.bfloat16.*Pass calibration=None"):
        export(half, tmp_path / "half.gguf", bits=8)
    export(half, tmp_path / "half.gguf", bits=8, calibration=None)
    export(wide, tmp_path / "wide.gguf", bits=8)
    assert max(error(tmp_path / name, logits(original, IDS)) for name in ("half.gguf", "wide.gguf")) < 0.05


@needs_llama
def test_options_that_gguf_cannot_take_are_refused(tiny, tmp_path):
    file = tmp_path / "model.gguf"
    with pytest.raises(ValueError, match="either bits=4 or max_size='1MB', not both"):
        export(tiny, file, bits=4, max_size="1MB")
    with pytest.raises(ValueError, match="GGUF needs text; use 'auto', None or your data"):
        export(tiny, file, max_size="1MB", calibration=tmp_path)
    found = export(tiny, file, max_size="1MB", calibration=texts(8, seed=2))
    assert found.nbytes <= 1e6 and found.kl < found.model_kl


@needs_llama
def test_sensitivity_chooses_the_types_within_the_size(llama, tmp_path, judged):
    (original, model), files = llama, [tmp_path / name for name in ("even.gguf", "ours.gguf", "smallest.gguf")]
    even = export(model, files[0], bits=4, calibration=None)
    judged.clear()
    ours = export(model, files[1], max_size=even.nbytes)
    assert 0.97 * even.nbytes < ours.nbytes == files[1].stat().st_size <= even.nbytes
    assert fields(files[0])[0] != fields(files[1])[0]
    found = [kl_divergence([logits(original, IDS)], [library.logits_of(file, IDS)]) for file in files[:2]]
    assert found[1] < 0.9 * found[0]
    ids = torch.cat(judged)
    assert ours.kl == pytest.approx(
        kl_divergence([logits(original, ids)], [library.logits_of(files[1], ids)]), rel=0.02
    )
    with pytest.raises(ValueError, match="smallest possible is max_size=") as refused:
        export(model, files[2], max_size="1kB")
    least = int(str(refused.value).split("max_size=")[2].split()[0])
    assert export(model, files[2], max_size=least).nbytes <= least


@needs_llama
@pytest.mark.parametrize("state", ["adapter", "merged"])
def test_a_fine_tune_survives(llama, tmp_path, state):
    config = lora(target_modules=["q_proj", "down_proj", "embed_tokens"], modules_to_save=["norm"])
    model, file = adapt(copy.deepcopy(llama[1]), config, size=0.05), tmp_path / "model.gguf"
    tuned, bare = logits(model, IDS), logits(llama[1], IDS)
    if state == "adapter":
        assert export(model, file, calibration=texts(40, seed=2)).kept > 0.9
    else:
        merge_lora(model, calibration=None).save_pretrained(tmp_path / "merged")
        with pytest.warns(UserWarning, match="earlier merge.*rounded twice"):
            report = export(reload(tmp_path / "merged"), file, tokenizer=tiny_tokenizer())
        assert report.base is None and report.kl > 0 and "rounded twice" in str(report)
    assert kl_divergence([tuned], [library.logits_of(file, IDS)]) < 0.15 * kl_divergence([tuned], [bare])


@needs_llama
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: small("olmo"), "one of these types"),
        (lambda: small(hidden_act="relu"), "activation='relu'"),
        (lambda: small("qwen2", rope_parameters=YARN | {"beta_fast": 8}), "beta_fast"),
        (lambda: small("qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=32), "norm_topk_prob"),
        (lambda: small("smollm3", no_rope_layers=[0]), "no_rope_layers"),
        (lambda: small("gemma2", layer_types=["full_attention"], head_dim=16), "layer_types"),
        (lambda: small("qwen3", attention_bias=True, head_dim=16), "o_proj.bias"),
        (lambda: small("gemma2", tie_word_embeddings=False, head_dim=16), "output head"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(tmp_path, config, message):
    with pytest.raises(ValueError, match=f"{message}.*as compressed-tensors"):
        export(packed(tmp_path, config())[1], tmp_path / "out/model.gguf")
    assert not (tmp_path / "out").exists()


@needs_llama
def test_compressed_tensors_is_advised_only_where_it_works(checkpoint, tiny, tmp_path):
    with pytest.raises(ValueError, match=r"one of these types[^.]*\. Keep the model in dynquant-hf's own format"):
        export(load(checkpoint("gpt2"), options=PLAIN), tmp_path / "model.gguf")
    with pytest.raises(ValueError, match="as compressed-tensors"):
        export(tiny, tmp_path / "model.gguf", tokenizer=word_tokenizer())
    assert export(tiny, tmp_path / "served", tokenizer=word_tokenizer(), calibration=None).base


@needs_llama
def test_a_missing_tokenizer_can_be_saved_beside_the_model(tmp_path):
    AutoModelForCausalLM.from_config(small(max_position_embeddings=16)).save_pretrained(tmp_path / "float")
    model = load(tmp_path / "float", options=PLAIN)
    with pytest.raises(ValueError, match="Save it beside the model"):
        export(model, tmp_path / "model.gguf")
    tiny_tokenizer().save_pretrained(tmp_path / "float")
    assert export(model, tmp_path / "model.gguf", calibration=None).nbytes


@needs_llama
@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (word_tokenizer, "WordLevel"),
        (lambda: tiny_tokenizer("pairs"), "same tokens"),
        (lambda: tiny_tokenizer(normalizer=normalizers.Lowercase()), "same tokens for 'Hello"),
        (lambda: tiny_tokenizer(template="{{ raise_exception('no') }}"), "chat template fails"),
    ],
)
def test_a_tokenizer_is_refused_before_any_work(tiny, tmp_path, monkeypatch, tokenizer, message):
    monkeypatch.delattr(to_gguf.GgufExport, "plan")
    with pytest.raises(ValueError, match=message):
        export(tiny, tmp_path / "model.gguf", tokenizer=tokenizer())


@needs_llama
def test_added_tokens_need_their_tokenizer(tiny, tmp_path):
    model, tokenizer = copy.deepcopy(tiny), tiny_tokenizer()
    tokenizer.add_tokens([f"<new{index}>" for index in range(12)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with pytest.raises(ValueError, match="tokenizer="):
        export(model, tmp_path / "model.gguf")
    export(model, tmp_path / "model.gguf", tokenizer=tokenizer)
    with library.opened(tmp_path / "model.gguf", vocab_only=True) as engine:
        assert engine.tokenize(b"<new11>", add_bos=False) == [len(tokenizer) - 1]


@needs_llama
def test_the_file_appears_whole_or_not_at_all(tiny, tmp_path):
    model = copy.deepcopy(tiny)
    model.lm_head.weight.data[5, 5] = torch.inf
    with pytest.raises(ValueError, match=r"lm_head\.weight.*infinity"):
        export(model, tmp_path / "model.gguf", calibration=None)
    assert not list(tmp_path.iterdir())
    export(tiny, tmp_path / "model", format="gguf")
    with pytest.raises(FileExistsError, match="new file"):
        export(tiny, tmp_path / "model", format="gguf")


def test_the_missing_extra_is_named(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match=r"dynquant-hf\[gguf\]"):
        export(tiny, tmp_path / "model.gguf")
