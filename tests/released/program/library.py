"""Every name, argument and attribute that version 0.1.0 offered to Python."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from released_backend import CALLS
from safetensors import safe_open
from tiny import IDS, TEXTS, error, load, logits, quantized, same_bytes, tokenizer
from torch import nn
from transformers import Trainer, TrainingArguments
from transformers.pytorch_utils import Conv1D

import dynquant_hf
from dynquant_hf import (
    DynQuantCallback,
    DynQuantConfig,
    QuantEmbedding,
    QuantExperts,
    QuantLinear,
    evaluate,
    export,
    init_lora_from_residual,
    merge_lora,
    report,
    track_statistics,
)

NAMES = [DynQuantCallback, DynQuantConfig, QuantEmbedding, QuantExperts, QuantLinear, evaluate, export]
NAMES += [init_lora_from_residual, merge_lora, report, track_statistics]
DEFAULTS = {"target_bits": 4.25, "max_size": None, "bits": None, "group_size": None, "calibration": "auto"}
DEFAULTS |= {"effort": "fast", "quantize_embeddings": False, "modules_to_not_convert": None, "overrides": None}
DEFAULTS |= {"portable": False, "backend": "auto"}


def widths(model):
    return {layer.name.rpartition(".")[2]: layer.bits for layer in report(model).layers}


def names_and_config():
    assert {each.__name__ for each in NAMES} <= {*dynquant_hf.__all__}
    assert dynquant_hf.__version__[0].isdigit()
    config = DynQuantConfig()
    assert {name: getattr(config, name) for name in DEFAULTS} == DEFAULTS
    assert config == DynQuantConfig(**DEFAULTS) == DynQuantConfig.from_dict(config.to_dict()) != DynQuantConfig(bits=3)
    assert config.quant_method == dict(config)["quant_method"] == "dynquant_hf"
    assert json.loads(config.to_json_string(use_diff=False))["target_bits"] == 4.25
    config.target_bits, config.calibration = 3.0, None
    assert 2.9 < report(load(quantization_config=config)).bits_per_weight <= 3.0
    with pytest.raises(TypeError, match="target_bits"):
        DynQuantConfig(target_bit=4)
    with pytest.raises(ValueError, match="bits=7"):
        DynQuantConfig(bits=7)


def options():
    for size in (90_000, "90kB", "88KiB"):
        assert 85_000 < report(quantized(max_size=size, calibration=None)).nbytes <= 88 * 1024
    for bits, group_size in zip((2, 3, 4, 5, 6, 8), (32, 64, 128, -1, 32, 64), strict=True):
        layers = report(quantized(bits=bits, group_size=group_size, calibration=None)).layers
        assert {layer.bits for layer in layers} == {bits} and layers[-1].group_size == group_size
    chosen = widths(
        quantized(overrides={"v_proj": 8}, modules_to_not_convert=["layers.*.mlp"], bits=3, calibration=None)
    )
    assert chosen.keys() == {"q_proj", "k_proj", "v_proj", "o_proj"} and chosen["v_proj"] == 8
    assert {"embed_tokens", "lm_head"} <= widths(quantized(quantize_embeddings=True, calibration=None)).keys()
    best, fast = (quantized(effort=effort, calibration=IDS) for effort in ("best", "fast"))
    assert error(logits(best), logits(load())) < error(logits(fast), logits(load()))


def calibration_data():
    Path("text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    Path("text.json").write_text(json.dumps([{"text": text} for text in TEXTS]))
    for name in ("text.csv", "text.tsv"):
        Path(name).write_text("\n".join(["text", *TEXTS]), encoding="utf-16")
    files = ["text.txt", Path("text.jsonl"), "text.json", "text.csv", ["text.tsv"]]
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    records = [{"prompt": text, "completion": " w5"} for text in TEXTS]
    blind = quantized(bits=4, group_size=64, calibration=None)
    for data in ("auto", TEXTS, chats, records, IDS.tolist(), tokenizer()(TEXTS), *files):
        assert not same_bytes(quantized(bits=4, group_size=64, calibration=data), blind), data


def saving_and_looking():
    model, original = quantized(), load()
    assert model.generate(IDS[:1, :4], min_new_tokens=4, max_new_tokens=4).shape == (1, 8)
    model.save_pretrained("saved")
    assert same_bytes(load("saved"), model) and torch.equal(logits(load("saved")), logits(model))
    listed = report(model=model)
    layer = next(layer for layer in listed.layers if layer.name == "model.layers.0.mlp.down_proj")
    held = model.get_submodule(layer.name)
    assert (layer.shape, layer.backend) == ((64, 128), "cpu") and 0 < layer.error < 0.5
    assert (layer.bits, layer.group_size, layer.nbytes) == (held.bits, held.group_size, held.nbytes)
    assert {each.name for each in listed.float_layers} == {"model.embed_tokens", "lm_head"}
    assert all(each.reason and each.shape == (128, 64) and each.nbytes == 32768 for each in listed.float_layers)
    assert 4.1 < listed.bits_per_weight <= 4.25 and listed.nbytes > sum(each.nbytes for each in listed.layers)
    assert "down_proj" in str(listed) and "<table" in listed._repr_html_() and listed.plot().axes
    score = evaluate(model=model, reference=original, text=TEXTS, tokenizer=tokenizer(), max_tokens=64)
    assert 0 < score.kl < 0.05 and 0.3 < score.top1_agreement <= 1 and 48 <= score.tokens <= 80
    assert score.perplexity == pytest.approx(score.reference_perplexity, rel=0.1)
    assert evaluate(original, "llama", TEXTS[0]).kl == pytest.approx(0, abs=1e-6)
    before = logits(model)
    assert type(model.dequantize().model.layers[0].mlp.down_proj) is nn.Linear and error(logits(model), before) < 0.03


def single_layers():
    torch.manual_seed(0)
    linear, conv, table, bank = nn.Linear(64, 32), Conv1D(32, 64), nn.Embedding(32, 64), torch.randn(2, 32, 64)
    made = [
        (QuantLinear.from_linear(linear=linear, bits=6, group_size=32), linear.weight),
        (QuantLinear.from_linear(conv, 6, 32), conv.weight.T),
        (QuantEmbedding.from_embedding(embedding=table, bits=6, group_size=32), table.weight),
        (QuantExperts.from_weights(weights=bank, bits=6, group_size=32), bank),
    ]
    for layer, weight in made:
        assert (layer.bits, layer.group_size, layer.backend) == (6, 32, "cpu")
        assert 6 < 8 * layer.nbytes / weight.numel() < 8
        assert layer.dequantize().dtype == torch.float32 and error(layer.dequantize(), weight) < 0.03
        assert {"codes", "groups", "row_scale"} <= layer.state_dict().keys()
    for layer in (
        QuantLinear.from_linear(linear),
        QuantEmbedding.from_embedding(table),
        QuantExperts.from_weights(bank),
    ):
        assert (layer.bits, layer.group_size) == (4, 64)
    packed, _, rows, experts = (layer for layer, _ in made)
    assert isinstance(packed, nn.Linear) and (packed.in_features, packed.out_features) == (64, 32)
    assert isinstance(rows, nn.Embedding) and (rows.num_embeddings, rows.embedding_dim) == (32, 64)
    assert torch.equal(packed.bias, linear.bias) and error(packed.weight, linear.weight) < 0.03
    assert error(rows(IDS % 32), table(IDS % 32)) < 0.03 and error(rows.weight, table.weight) < 0.03
    x = torch.randn(3, 64)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        out, routed = packed(x.to(dtype)), experts(x.to(dtype), torch.ones(3, 1, dtype=torch.long))
        assert out.dtype == routed.dtype == dtype
        assert error(out, linear(x)) < 0.04 and error(routed[:, 0], x @ bank[1].T) < 0.04
    with pytest.warns(UserWarning), torch.no_grad():
        packed.weight.zero_()
    assert torch.equal(packed(x)[0], linear.bias)


def adapted(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))


def train(model):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.02)
    for _ in range(3):
        model.train()(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def statistics():
    model = adapted(prepare_model_for_kbit_training(load("saved")))
    with track_statistics(model=model, output_dir="tracked"):
        train(model)
    callback = DynQuantCallback(output_dir=Path("recorded"))
    arguments = TrainingArguments("run", max_steps=2, use_cpu=True, report_to=[], save_strategy="no")
    data = [{"input_ids": row, "labels": row} for row in IDS]
    Trainer(adapted(load("saved")), arguments, train_dataset=data, callbacks=[callback]).train()
    for folder in ("tracked", callback.output_dir):
        with safe_open(Path(folder, "dynquant_statistics.safetensors"), "pt") as file:
            assert file.metadata()["model_type"] == "llama"
        assert not same_bytes(quantized(calibration=folder), quantized(calibration=None))


def merging():
    explicit = {"base": "llama", "calibration": TEXTS, "tokenizer": tokenizer()}
    for arguments in ({}, explicit, {"base": False, "calibration": None}):
        model = adapted(load("saved"))
        before, after = logits(model), logits(train(model))
        merged = merge_lora(peft_model=model, **arguments)
        assert widths(merged) == widths(load("saved")) and error(logits(merged), after) < error(before, after) / 2
        if arguments.get("base") is False:
            assert merged.merge_report.base is merged.merge_report.kl is None
        else:
            assert merged.merge_report.base and 0 < merged.merge_report.kl < merged.merge_report.adapter_kl
    for arguments in ({}, explicit):
        model = adapted(load("saved"))
        before = error(logits(model), logits(load()))
        assert init_lora_from_residual(peft_model=model, **arguments) is model
        assert error(logits(model), logits(load())) < before
    before = logits(model)
    assert error(logits(model.merge_and_unload()), before) < 0.03


def exporting():
    model = quantized(portable=True, calibration=None)
    export(model=model, path=Path("served"), format="compressed-tensors")
    export(model, "served-too")
    for folder in ("served", "served-too"):
        assert "compressed-tensors" in Path(folder, "config.json").read_text()
        assert error(logits(quantized(folder)), logits(model)) < 0.01


def backends():
    def outputs(model):
        """With gradients on, no backend rounds activations."""
        x = model.get_input_embeddings()(IDS[:2]).requires_grad_()
        out = model(inputs_embeds=x).logits
        return out, *torch.autograd.grad(out.square().sum(), x), model.model.layers[0].self_attn.q_proj.dequantize()

    with patch.dict(os.environ, DYNQUANT_BACKEND="complete"):
        model = quantized("mixtral", quantize_embeddings=True, calibration=IDS[:2])
        assert {layer.backend for layer in report(model).layers} == {"complete"}
        assert error(logits(model), logits(load("mixtral"))) < 0.4
        model.save_pretrained("experts")
    expected = outputs(load("experts"))
    for name in ("complete", "minimal", "reference", "cpu"):
        model = quantized("experts", backend=name)
        assert {layer.backend for layer in report(model).layers} == {name}
        assert max(map(error, outputs(model), expected)) < 1e-4
    methods = {"refusal", "dequantize", "gather", "matmul", "matmul_transposed", "expert_matmul"}
    assert CALLS.keys() == methods | {"expert_matmul_transposed", "bind", "bound", "fit", "minimal"}, CALLS


STEPS = [names_and_config, options, calibration_data, saving_and_looking, single_layers]
STEPS += [statistics, merging, exporting, backends]
