import copy
import json
import logging
import shutil
import warnings
from contextlib import nullcontext

import pytest
import torch
from peft import AdaLoraConfig, IA3Config, PeftModel, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification

from dynquant_hf import QuantEmbedding, QuantLinear, export, init_lora_from_residual, merge_lora
from dynquant_hf.lora.verdict import share_kept
from dynquant_hf.nn.surgery import packed_modules
from tests.interop import writers
from tests.lora.adapters import adapt, assert_near, lora, nudge, packed
from tests.models import amplify_mlp, load, logits, reload, tiny_model, token_ids

TEXT = token_ids(16, 32, seed=1)


def size(model):
    return sum(layer.nbytes for layer in packed_modules(model).values())


def weights(model):
    """All linear weights of the blocks as one vector, with any adapter merged in."""
    model = copy.deepcopy(model).merge_and_unload() if isinstance(model, PeftModel) else model
    layers = [layer for layer in model.model.layers.modules() if isinstance(layer, torch.nn.Linear)]
    return torch.cat([layer.weight.detach().clone().flatten() for layer in layers])


def counting(batch, seed):
    """A task that can be learned and held out: each token is one more than the last."""
    return (token_ids(batch, 1, seed) + torch.arange(16)) % 32 + 3


def fine_tuned(base):
    torch.manual_seed(0)
    model = get_peft_model(base, lora()).train()
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 2e-4)
    for step in range(30):
        model(input_ids=counting(4, step), labels=counting(4, step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@pytest.fixture(scope="module")
def trained(checkpoint):
    return fine_tuned(packed(checkpoint(), backend="auto"))


@pytest.mark.parametrize(("base", "least"), [(None, 0.9), (False, 0.8)])
def test_a_gain_from_an_update_far_below_one_step_is_kept(trained, checkpoint, tmp_path, caplog, base, least):
    def loss(model):
        return model(input_ids=counting(64, 99), labels=counting(64, 99)).loss.item()

    start = packed(checkpoint(), backend="auto")
    rounding = (weights(start) - weights(reload(checkpoint()))).norm()
    assert (weights(trained) - weights(start)).norm() < 0.5 * rounding
    with caplog.at_level(logging.WARNING, "dynquant_hf"):
        merged = merge_lora(copy.deepcopy(trained), base=base)
    assert loss(start) - loss(merged) > least * (loss(start) - loss(trained)) > 0.1
    assert size(merged) == size(start) and not any("lora" in name for name in merged.state_dict())
    assert str(merged.merge_report) in caplog.text
    assert merged.merge_report.base == (None if base is False else str(checkpoint().resolve()))
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits(reload(tmp_path)), logits(merged))


@pytest.mark.parametrize("options", [{}, {"portable": True}, {"bits": 3}, {"bits": 8}])
@pytest.mark.parametrize("calibration", [None, TEXT], ids=["weights only", "calibrated"])
def test_without_an_original_the_update_survives_on_average(checkpoint, options, calibration):
    start = packed(checkpoint(), **options)
    model = adapt(copy.deepcopy(start), size=0.008 / 2 ** ((options.get("bits", 4) - 4) / 2))
    update = weights(model) - weights(start)
    moved = weights(merge_lora(model, base=False, calibration=calibration)) - weights(start)
    assert float(moved @ update / (update @ update)) == pytest.approx(1, abs=0.2)


def test_the_report_gives_the_divergence_on_text_kept_apart(checkpoint):
    model = adapt(packed(checkpoint()), size=0.05).eval()
    ids = TEXT[:1]
    unmerged, without = (logits(each, ids).log_softmax(-1) for each in (model, packed(checkpoint())))
    merged = merge_lora(model, calibration=ids)
    found = merged.merge_report
    for kl, other in ((found.kl, logits(merged, ids).log_softmax(-1)), (found.adapter_kl, without)):
        assert kl == pytest.approx((unmerged.exp() * (unmerged - other)).sum(-1).mean().item(), rel=1e-3)
    assert 0 < found.kl < found.adapter_kl


def test_the_report_says_that_a_fine_tune_was_kept(trained):
    found = merge_lora(copy.deepcopy(trained), calibration=token_ids(9, 4)).merge_report
    assert "merge with some of your training texts as calibration=" in str(found)
    found = merge_lora(copy.deepcopy(trained), calibration=counting(72, 5)).merge_report
    assert found.kept == pytest.approx(1, abs=0.15)
    assert str(found).startswith("The merge kept the fine-tune")


def test_the_report_says_that_a_fine_tune_was_lost(trained, monkeypatch):
    monkeypatch.setattr("dynquant_hf.lora.merge.merged_weights", lambda layer: (layer.base_layer.dequantize(), None))
    found = merge_lora(copy.deepcopy(trained), calibration=counting(72, 5)).merge_report
    assert found.kept < 0.3
    assert str(found).startswith("The merge lost part of the fine-tune")


@pytest.mark.filterwarnings("ignore:The quantized model may be far")
def test_more_bits_or_the_float_checkpoint_keep_what_a_merge_lost(checkpoint, trained):
    def merge(model, base):
        return merge_lora(copy.deepcopy(model), base=base, calibration=counting(144, 5)).merge_report

    coarse = fine_tuned(packed(checkpoint(), backend="auto", bits=3))
    lost = merge(coarse, False)
    assert "fine-tune a model with more bits" in str(lost) and "base=FLOAT_CHECKPOINT" in str(lost)
    assert merge(trained, False).kept > lost.kept + 0.1
    assert merge(coarse, checkpoint()).kept > lost.kept + 0.1


@pytest.mark.parametrize("size", [0, 1e-5])
def test_the_report_gives_no_verdict_on_an_adapter_without_effect(checkpoint, size):
    found = merge_lora(adapt(packed(checkpoint()), size=size), calibration=TEXT).merge_report
    assert found.kept is None
    assert "does not show whether" in str(found)


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_the_share_kept_is_not_lowered_by_noise_or_offsets(share):
    bare, effect, noise = torch.randn(3, 1, 256, 50, generator=torch.Generator().manual_seed(0))
    bare[..., 0] = -torch.inf
    merged = bare + 0.1 * share * effect + 0.2 * noise + 3
    assert share_kept([bare], [bare + 0.1 * effect - 1], [merged]) == pytest.approx(share, abs=0.1)


def test_a_shortfall_within_the_noise_is_not_called_a_loss():
    effect = torch.tensor([1.0, -1.0]).expand(100, 2)
    spread = torch.tensor([0.3, -0.3]).repeat(50)[:, None]
    assert share_kept([0 * effect], [effect], [0.75 * effect]) == pytest.approx(0.75)
    assert share_kept([0 * effect], [effect], [(0.75 + spread) * effect]) is None


CASES = {
    "dora": ("llama", {}, lora(use_dora=True)),
    "pissa": ("llama", {}, lora(init_lora_weights="pissa")),
    "adalora": ("llama", {}, AdaLoraConfig(total_step=9, lora_alpha=128, target_modules=["q_proj", "up_proj"])),
    "ia3": ("gpt2", {}, IA3Config(task_type="CAUSAL_LM")),
    "conv1d": ("gpt2", {}, lora(lora_bias=True)),
    "experts": ("mixtral", {}, lora(target_modules=["q_proj", "o_proj"])),
    "float layers": ("llama", {"modules_to_not_convert": ("up_proj",)}, lora(modules_to_save=["lm_head"])),
}


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_adapter_merges_to_a_packed_model(checkpoint, tmp_path, case):
    family, options, config = CASES[case]
    start = packed(checkpoint(family), bits=8, **options)
    model = adapt(copy.deepcopy(start), config, size=0.05).eval()
    expected = logits(model)
    merged = merge_lora(model, calibration=TEXT)
    assert size(merged) == size(start)
    assert (logits(merged) - expected).norm() < 0.2 * (logits(start) - expected).norm()
    merged.save_pretrained(tmp_path)
    assert_near(logits(reload(tmp_path)), logits(merged), 0.03)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_an_adapter_on_a_tied_table_unties_it_and_both_stay_packed(checkpoint, tmp_path, target):
    start = packed(checkpoint(tie_word_embeddings=True), bits=8, quantize_embeddings=True)
    model = adapt(start, lora(target_modules=[target]), size=0.05).eval()
    expected = logits(model)
    merge_lora(model, calibration=TEXT).save_pretrained(tmp_path)
    again = reload(tmp_path)
    assert isinstance(again.lm_head, QuantLinear) and isinstance(again.model.embed_tokens, QuantEmbedding)
    assert not again.config.tie_word_embeddings
    assert_near(logits(again), expected, 0.03)


def test_a_classifier_merges_with_or_without_data(checkpoint):
    torch.manual_seed(0)
    model = load(checkpoint(), AutoModelForSequenceClassification, {"calibration": None, "bits": 8})
    model = adapt(model, lora(task_type="SEQ_CLS")).eval()
    expected = logits(model, TEXT)
    assert_near(logits(merge_lora(copy.deepcopy(model), calibration=TEXT), TEXT), expected, 0.05)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="dynquant_hf")
        assert_near(logits(merge_lora(copy.deepcopy(model), calibration=None), TEXT), expected, 0.05)
    with pytest.warns(UserWarning, match="cannot be sampled.*training texts.*calibration=None"):
        merged = merge_lora(model)
    assert merged.merge_report.kl is None
    assert_near(logits(merged, TEXT), expected, 0.05)


@pytest.mark.filterwarnings("error:::dynquant_hf")
def test_a_model_without_logits_merges_without_data(checkpoint):
    model = adapt(load(checkpoint(), AutoModel, {"calibration": None, "bits": 8}), lora(task_type=None))
    with pytest.raises(ValueError, match="into logits; pass calibration=None"):
        merge_lora(model, calibration=TEXT)
    assert merge_lora(model, calibration=None).merge_report.base


def test_an_adapter_that_is_already_merged_counts_once(checkpoint):
    first, second = (adapt(packed(checkpoint())) for _ in range(2))
    second.merge_adapter()
    assert torch.equal(*(logits(merge_lora(model, calibration=None)) for model in (first, second)))


def test_the_residual_of_a_reloaded_adapter_is_not_added_twice(checkpoint, tmp_path):
    model = init_lora_from_residual(get_peft_model(packed(checkpoint()), lora(r=32)), calibration=None)
    residual = weights(model) - weights(packed(checkpoint()))
    model.save_pretrained(tmp_path)
    merged = merge_lora(PeftModel.from_pretrained(packed(checkpoint()), tmp_path), calibration=None)
    again = merge_lora(get_peft_model(packed(checkpoint()), lora()), calibration=None)
    assert (weights(merged) - weights(again)).norm() < 0.3 * residual.norm()


@pytest.mark.parametrize("saving", [{"max_shard_size": "200KB"}, {"variant": "fp16"}])
def test_the_original_is_found_again_after_saving(tmp_path, saving):
    tiny_model().save_pretrained(tmp_path / "repo" / "sub", **saving)
    where = {"subfolder": "sub", "variant": saving.get("variant"), "dtype": torch.float16}
    load(tmp_path / "repo", options={"calibration": None}, **where).save_pretrained(tmp_path / "packed")
    merged = merge_lora(adapt(reload(tmp_path / "packed")), calibration=None)
    assert merged.merge_report.base == str(tmp_path / "repo" / "sub")


def test_a_moved_original_is_reported_and_can_be_named(checkpoint, tmp_path):
    shutil.copytree(checkpoint(), tmp_path / "old")
    model = adapt(load(tmp_path / "old", options={"calibration": None}))
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.warns(UserWarning, match="old cannot be read.*base="):
        assert merge_lora(copy.deepcopy(model), calibration=None).merge_report.base is None
    with pytest.raises(ValueError, match=r"base=.*old cannot be read"):
        merge_lora(model, base=tmp_path / "old")
    assert merge_lora(model, base=tmp_path / "new", calibration=None).merge_report.base == str(tmp_path / "new")


def test_another_checkpoint_is_refused_and_nothing_changes(checkpoint, tmp_path):
    sibling = tiny_model()
    sibling.model.layers[1].mlp.up_proj.weight.data *= 1.02  # far less than the quantization error
    sibling.save_pretrained(tmp_path)
    model = adapt(packed(checkpoint())).eval()
    expected = logits(model)
    for base, cause in [
        (tmp_path, r"layers\.1\.mlp\.up_proj has other values"),
        (checkpoint(hidden_size=64), r"q_proj is torch.float32 \[64, 64\]"),
        (checkpoint("gpt2"), r"q_proj is missing"),
    ]:
        with pytest.raises(ValueError, match=cause):
            merge_lora(model, base=base)
    assert torch.equal(logits(model), expected)


def test_a_model_that_records_no_source_has_its_base_checked_by_distance(checkpoint, tmp_path):
    packed(checkpoint()).save_pretrained(tmp_path / "packed")
    config = json.loads((tmp_path / "packed" / "config.json").read_text())
    config["quantization_config"]["source"] = {}
    (tmp_path / "packed" / "config.json").write_text(json.dumps(config))
    model = adapt(reload(tmp_path / "packed"))
    with pytest.raises(ValueError, match="has other values"):
        merge_lora(model, base=checkpoint(seed=1))
    assert merge_lora(model, base=checkpoint(), calibration=None).merge_report.base


def test_a_second_merge_does_not_go_back_to_the_original(checkpoint):
    model = adapt(merge_lora(adapt(packed(checkpoint())), calibration=None))
    with pytest.raises(ValueError, match="an earlier merge"):
        merge_lora(model, base=checkpoint())
    with pytest.warns(UserWarning, match=r"an earlier merge.*twice\. Pass base=False"):
        merge_lora(copy.deepcopy(model), calibration=None)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="dynquant_hf|tests")
        merge_lora(model, base=False, calibration=None)


def test_replicated_layers_are_not_taken_for_the_originals(checkpoint):
    model = adapt(packed(checkpoint(), bits=8), lora(layer_replication=[(1, 2), (0, 1)])).eval()
    expected = logits(model)
    with pytest.warns(UserWarning, match="layer_replication"):
        assert_near(logits(merge_lora(model, calibration=None)), expected, 0.05)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("shape", [(1, 1), (1, 128), (128, 1)], ids=["plain", "columns", "rows"])
def test_an_original_that_was_rescaled_before_quantizing_is_refused(checkpoint, tmp_path, shape, bits):
    original = tiny_model()
    spread = 0.0 if shape == (1, 1) else 0.4 if bits == 2 else 0.15
    factors = (spread * torch.randn(shape, generator=torch.Generator().manual_seed(0))).exp()
    original.model.layers[1].self_attn.q_proj.weight.data *= factors
    original.save_pretrained(tmp_path)
    model = packed(checkpoint(), bits=bits)
    model.config.quantization_config._manifest.source = {}  # as for a converted checkpoint
    with pytest.raises(ValueError, match=r"1\.self_attn\.q_proj differs by a factor") if spread else nullcontext():
        assert merge_lora(adapt(model), base=tmp_path, calibration=None).merge_report.base


@pytest.mark.parametrize("merge", [merge_lora, lambda model: model.merge_and_unload()])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"trainable_token_indices": [3, 4]},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_a_tied_float_table_merges_to_the_same_model(checkpoint, tmp_path, options, merge):
    model = adapt(packed(checkpoint(tie_word_embeddings=True), bits=8), lora(**options), size=0.05).eval()
    expected = logits(model)
    merged = merge(model)
    merged.save_pretrained(tmp_path)
    for each in (merged, reload(tmp_path)):
        assert_near(logits(each), expected, 0.05)


def test_a_converted_checkpoint_can_be_exported_after_a_merge(checkpoint, tmp_path):
    config, write = writers.gptq_config(desc_act=True), writers.by_grid(writers.gptq, order=1)
    model = load(writers.write_model(checkpoint(), tmp_path, config, write)[0])
    merged = merge_lora(adapt(model), base=False, calibration=None)
    export(merged, tmp_path / "served")
    assert_near(weights(load(tmp_path / "served")), weights(merged), 1e-3)


def test_a_failure_in_the_last_layer_leaves_the_adapter_whole(checkpoint):
    model = adapt(packed(checkpoint())).train()
    model.get_base_model().model.layers[1].mlp.down_proj.lora_B["default"].weight.data[0, 0] = torch.nan
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj: NaN"):
        merge_lora(model, calibration=None)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    assert model.training and all(p.requires_grad == ("lora_" in name) for name, p in model.named_parameters())


@pytest.mark.parametrize("way", ["add_adapter", "load_adapter"])
def test_an_adapter_that_transformers_added_merges_to_the_same_bytes(checkpoint, tmp_path, way):
    def base():
        return packed(checkpoint(), modules_to_not_convert=("up_proj",))

    config = lora(use_dora=True, modules_to_save=["lm_head"])
    model = base()
    if way == "add_adapter":
        model.add_adapter(config, "task")
        nudge(model).save_pretrained(tmp_path / "adapter")
    else:
        adapt(base(), config).save_pretrained(tmp_path / "adapter")
        model.load_adapter(tmp_path / "adapter", "task")
    expected = merge_lora(PeftModel.from_pretrained(base(), tmp_path / "adapter"), calibration=TEXT[:4])
    assert merge_lora(model, calibration=TEXT[:4]) is model
    assert model.merge_report == expected.merge_report
    model.save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(reload(tmp_path / "merged").state_dict(), expected.state_dict(), rtol=0, atol=0)
    model.add_adapter(lora(), "task")  # the name is free again


def test_wrong_arguments_are_named(checkpoint):
    with pytest.raises(TypeError, match="not a LlamaForCausalLM"):
        merge_lora(packed(checkpoint()))
    (injected := packed(checkpoint())).add_adapter(lora())
    injected.disable_adapters()
    with pytest.raises(ValueError, match=r"after enable_adapters\(\)"):
        merge_lora(injected)
    injected.enable_adapters()
    assert merge_lora(injected, calibration=None) is injected
    with pytest.raises(ValueError, match="no active adapter on a packed layer"):
        merge_lora(adapt(reload(checkpoint())))
    model = adapt(packed(checkpoint()))
    with pytest.raises(TypeError, match="base=3"):
        merge_lora(model, base=3)
    with pytest.raises(ValueError, match="needs text; use 'auto', None, or your data"):
        merge_lora(model, calibration=checkpoint())
    with model.disable_adapter(), pytest.raises(ValueError, match="outside disable_adapter"):
        merge_lora(model)
    assert merge_lora(model, calibration=None).merge_report.base


def test_a_model_that_zero_3_has_partitioned_is_refused(checkpoint):
    model = adapt(packed(checkpoint()))
    codes = model.get_base_model().model.layers[0].mlp.up_proj.base_layer.codes
    codes.data = codes.new_empty(0)  # as DeepSpeed leaves a parameter between calls
    with pytest.raises(ValueError, match=r"up_proj.* is sharded\. Save the adapter"):
        merge_lora(model)


def test_inputs_that_overflow_in_float16_are_fitted_in_the_dtypes_that_the_error_names(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    amplify_mlp(model, 1e4)
    model.save_pretrained(tmp_path)

    def merge(dtype):
        packed = load(tmp_path, options={"calibration": None, "bits": 8}, dtype=dtype)
        return merge_lora(adapt(packed, lora(target_modules=["down_proj"])), calibration=token_ids(8, 32))

    with pytest.raises(ValueError, match=r"down_proj: its inputs are not finite; try .*bfloat16 or torch\.float32"):
        merge(torch.float16)
    assert all(merge(dtype).merge_report.kept > 0.8 for dtype in (torch.bfloat16, torch.float32))
