"""Whole foreign checkpoints through `from_pretrained`, against a float twin that holds the same weights."""

import json
import re
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from dynquant_hf import DynQuantConfig, QuantEmbedding, QuantExperts, QuantLinear, evaluate, report
from dynquant_hf.nn.surgery import float_key, packed_modules
from tests.hf.test_architectures import small_config
from tests.interop import writers
from tests.interop.writers import (
    Grid,
    awq_config,
    by_grid,
    config_group,
    dynquant_config,
    edit_config,
    edit_tensors,
    gptq_config,
    pack_quantized_config,
    write_model,
)
from tests.models import load, logits, reload, tiny_model, token_ids
from tests.weights import relative_error

pytestmark = pytest.mark.filterwarnings("error::UserWarning:dynquant_hf", "error::UserWarning:transformers.quantizers")

Q_PROJ = "model.layers.0.self_attn.q_proj"
FORMATS = {
    "gptq": (gptq_config(checkpoint_format="gptq"), by_grid(partial(writers.gptq, version="gptq"))),
    "act-order": (gptq_config(3, desc_act=True), by_grid(writers.gptq, bits=3, order=1)),
    "awq": (awq_config(64), by_grid(writers.awq, group_size=64)),
    "pack-quantized": (pack_quantized_config(), by_grid(writers.pack_quantized)),
}


def assert_matches(model, twin, packed):
    modules, twin = packed_modules(model), reload(twin)
    assert len(modules) == packed
    for name, module in modules.items():
        expected = twin.get_parameter(float_key(name, module))
        if not module.packed.codes.is_meta:
            actual = module.dequantize().cpu()
            assert relative_error(actual.T if "c_" in name else actual, expected) < 1e-3, name
    # With gradients on, the kernels do not round activations.
    ids = token_ids().to("cuda" if model.device.type == "cuda" else "cpu")
    assert relative_error(model(ids).logits, logits(twin)) < (0.03 if ids.is_cuda else 0.002)


@pytest.fixture
def gptq(checkpoint, tmp_path):
    return write_model(checkpoint(), tmp_path, *FORMATS["act-order"])


def test_a_reference_needs_no_other_library(gptq, no_other_library):
    assert evaluate(reload(gptq[1]), gptq[0], token_ids()).kl < 1e-3


@pytest.mark.parametrize(("family", "packed"), [("llama", 14), ("mixtral", 12)])
@pytest.mark.parametrize("kind", FORMATS)
def test_converts_and_saves_in_our_format(checkpoint, tmp_path, kind, family, packed):
    foreign, twin = write_model(checkpoint(family), tmp_path, *FORMATS[kind])
    model, info = load(foreign, output_loading_info=True)
    assert not any(info.values())
    assert_matches(model, twin, packed)
    model.save_pretrained(tmp_path / "ours")
    saved = json.loads((tmp_path / "ours/config.json").read_text())["quantization_config"]
    assert saved["quant_method"] == "dynquant_hf"
    assert saved["target_bits"] == pytest.approx(report(model).bits_per_weight, abs=0.01)
    assert torch.equal(logits(reload(tmp_path / "ours")), logits(model))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(("family", "packed"), [("llama", 14), ("mixtral", 12)])
@pytest.mark.parametrize("kind", FORMATS)
def test_on_cuda(checkpoint, tmp_path, kind, family, packed):
    foreign, twin = write_model(checkpoint(family), tmp_path, *FORMATS[kind])
    model, on_cpu = load(foreign, device_map="cuda"), load(foreign)
    assert {module.backend for module in packed_modules(model).values()} == {"cuda"}
    assert all(torch.equal(value.cpu(), on_cpu.state_dict()[key]) for key, value in model.state_dict().items())
    assert_matches(model, twin, packed)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dtype_does_not_round_the_scales(gptq, dtype):
    model = load(gptq[0], dtype=dtype)
    assert model.dtype == model.lm_head.weight.dtype == dtype
    assert torch.equal(model.get_submodule(Q_PROJ).dequantize(), reload(gptq[1]).get_submodule(Q_PROJ).weight)


def test_lora_trains_and_its_adapter_reloads(gptq, tmp_path):
    torch.manual_seed(0)
    model, ids = get_peft_model(load(gptq[0]), LoraConfig(target_modules="all-linear")), token_ids()
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    model.save_pretrained(tmp_path / "adapter")
    assert relative_error(logits(load(tmp_path / "adapter")), logits(model.eval())) < 0.05


def mixed(pack, rules, **options):
    def write(name, shape, seed):
        rule = next((rule for pattern, rule in rules.items() if re.search(pattern, name)), {})
        return by_grid(pack, **options | rule)(name, shape, seed)

    return write


@pytest.mark.parametrize("tied", [False, True])
def test_gptq_dynamic_and_head(checkpoint, tmp_path, tied):
    rules = {r".*\.0\..*v_proj": {"bits": 8, "group_size": 64}, ".*v_proj": {"bits": 2}, "lm_head": {"bits": 8}}
    dynamic = {"v_proj": {"bits": 3}} | {f"+:{key}": rule for key, rule in rules.items()} | {"-:.*o_proj": {}}
    config = gptq_config(dynamic=dynamic, lm_head=True)
    foreign, twin = write_model(checkpoint(), tmp_path, config, mixed(writers.gptq, rules), "[^o]_proj$|lm_head")
    edit_config(foreign, tie_word_embeddings=tied)
    model = load(foreign)
    assert_matches(model, twin, 13)
    assert [layer.self_attn.v_proj.bits for layer in model.model.layers] == [8, 2]
    model.save_pretrained(tmp_path / "ours")
    assert_matches(reload(tmp_path / "ours"), twin, 13)
    assert len(packed_modules(load(foreign, AutoModel))) == 12
    assert load(foreign, AutoModelForSequenceClassification, num_labels=3).score.weight.requires_grad


def test_pack_quantized_targets_rank(checkpoint, tmp_path):
    groups = config_group([Q_PROJ], 8), config_group(["re:.*q_proj"], 3), config_group(["Linear"], 5)
    config = pack_quantized_config(*groups, config_group(["Embedding"], 6), version="0.12.0")
    rules = {Q_PROJ: {"bits": 8}, "q_proj": {"bits": 3}, "embed": {"bits": 6}}
    write = mixed(partial(writers.pack_quantized, padded=True), rules, bits=5)
    foreign, twin = write_model(checkpoint(), tmp_path, config, write, "_proj$|embed")
    assert_matches(load(foreign), twin, 15)


def test_conv1d_with_biases(checkpoint, tmp_path):
    foreign, twin = write_model(checkpoint("gpt2"), tmp_path, *FORMATS["act-order"], r"\.c_\w+$", transposed=True)
    assert_matches(load(foreign), twin, 8)


def test_layers_that_we_would_leave_float_stay_packed(checkpoint, tmp_path):
    source = checkpoint(num_key_value_heads=1, num_attention_heads=16)
    foreign, twin = write_model(source, tmp_path, *FORMATS["awq"])
    assert_matches(load(foreign), twin, 14)


def test_a_fused_layer_is_split_as_the_model_splits_its_floats(tmp_path):
    AutoModel.from_config(small_config("nomic_bert")).save_pretrained(tmp_path / "float")
    foreign, twin = write_model(tmp_path / "float", tmp_path, *FORMATS["act-order"], "Wqkv")
    modules, twin = packed_modules(load(foreign, AutoModel)), reload(twin, AutoModel)
    assert len(modules) == 6
    assert all(torch.equal(module.dequantize(), twin.get_submodule(name).weight) for name, module in modules.items())


def test_experts_differ_in_order_width_and_group(checkpoint, tmp_path):
    rules = {r".*\.10\.w3": {"bits": 8, "order": 10}, r".*\.2\.w2": {"group_size": -1}}
    rules |= {rf".*experts\.{expert}\.": {"order": expert} for expert in range(1, 12)}
    dynamic = {r".*\.10\.w3": {"bits": 8}, r".*\.2\.w2": {"group_size": -1}}
    source = checkpoint("mixtral", num_local_experts=12, num_hidden_layers=1)
    foreign, twin = write_model(source, tmp_path, gptq_config(dynamic=dynamic), mixed(writers.gptq, rules))
    model = load(foreign)
    assert_matches(model, twin, 6)
    assert [bank.bits for bank in model.modules() if isinstance(bank, QuantExperts)] == [8, 4]


@pytest.mark.parametrize(
    ("layers", "rules", "reason", "packed"),
    [
        (r"_proj$|\.w.$|\.gate$", {}, "router", 12),
        (r"_proj$|\.w2$", {}, "the other bank", 8),
        (r"_proj$|\.w.$", {"w1": {"order": 1}, "w3": {"order": 2}}, "g_idx", 8),
    ],
)
def test_what_cannot_stay_packed_is_decoded_with_a_warning(checkpoint, tmp_path, layers, rules, reason, packed):
    foreign, twin = write_model(checkpoint("mixtral"), tmp_path, gptq_config(), mixed(writers.gptq, rules), layers)
    with pytest.warns(UserWarning, match=f"decoded to floats .*{reason}") as said:
        model = load(foreign)
    named = re.search(r"such as (\S+?)(\.weight)? ", str(said[0].message))[1]
    assert named in {layer.name for layer in report(model).float_layers}
    assert_matches(model, twin, packed)


@pytest.mark.parametrize("layers", [r"[012]\.w.$", r"[012]\.w1$|\.w[23]$", r"\.w[12]$"])
def test_banks_that_are_partly_float_are_refused(checkpoint, tmp_path, layers):
    foreign, _ = write_model(checkpoint("mixtral"), tmp_path, *FORMATS["gptq"], layers)
    with pytest.raises(ValueError, match=r"experts\.gate_up_proj .* float"):
        load(foreign)


def write_dynquant(source, folder, layers):
    modules = {}

    def write(name, shape, seed):
        grid = Grid.random(shape, 3, seed=seed, dtype=torch.bfloat16)
        modules[name] = {"bits": 3, "out_features": shape[0]} if seed % 2 else 3
        return writers.dynquant(grid, 32, grid.scale * -3.3)

    return write_model(source, folder, dynquant_config(modules), write, layers)


def test_dynquant_banks_load_with_no_config(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "float", save_original_format=False)
    foreign, twin = write_dynquant(tmp_path / "float", tmp_path, "_proj$")
    assert_matches(reload(foreign), twin, 12)
    assert_matches(load(foreign), twin, 12)
    reload(foreign).save_pretrained(tmp_path / "ours")
    assert_matches(reload(tmp_path / "ours"), twin, 12)


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("stored_as", ["model.embed_tokens", "lm_head"])
def test_dynquant_tied_table(checkpoint, tmp_path, stored_as, offloaded):
    foreign, twin = write_dynquant(checkpoint(tie_word_embeddings=True), tmp_path, "_proj$|embed")
    (foreign / "config.json").write_text((foreign / "config.json").read_text().replace("model.embed_tokens", stored_as))
    edit_tensors(
        foreign, lambda t: t.update({key.replace("model.embed_tokens", stored_as): t.pop(key) for key in list(t)})
    )
    model = reload(foreign, device_map={"": "disk" if offloaded else "cpu"}, offload_folder=tmp_path / "offload")
    assert_matches(model, twin, 16)
    assert isinstance(model.model.embed_tokens, QuantEmbedding)
    assert offloaded or model.lm_head.codes is model.model.embed_tokens.codes


def test_dynquant_conv1d_is_grouped_along_its_outputs(checkpoint, tmp_path):
    foreign, twin = write_dynquant(checkpoint("gpt2"), tmp_path, r"\.c_\w+$|wte")
    with pytest.warns(UserWarning, match="along the outputs"):
        assert_matches(reload(foreign), twin, 2)


def shard(folder, base="model"):
    """Every module straddles both files."""
    tensors, files = load_file(folder / "model.safetensors"), {}
    for index in range(2):
        part = dict(sorted(tensors.items())[index::2])
        save_file(part, folder / f"{base}-{index}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(part, f"{base}-{index}.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / f"{base}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


@pytest.mark.parametrize(("family", "packed"), [("llama", 14), ("mixtral", 12)])
def test_shards_and_disk_offload(checkpoint, tmp_path, family, packed):
    foreign, twin = write_model(checkpoint(family), tmp_path, *FORMATS["act-order"])
    shard(foreign)
    budget = int(0.8 * load(foreign).get_memory_footprint())
    model = load(foreign, device_map="auto", max_memory={"cpu": budget}, offload_folder=tmp_path / "offload")
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    assert_matches(model, twin, packed)
    with pytest.warns(UserWarning, match="offloaded"):
        model.save_pretrained(tmp_path / "ours")
    assert_matches(reload(tmp_path / "ours"), twin, packed)


def drop(prefix):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(prefix)]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors[f"{Q_PROJ}.g_idx"].add_(1), rf"{Q_PROJ}\.g_idx"),
        (drop(f"{Q_PROJ}.qweight"), rf"{Q_PROJ}\.qweight"),
        (drop(f"{Q_PROJ}.scales"), rf"{Q_PROJ}\.scales"),
        (drop(Q_PROJ), rf"{Q_PROJ}\.weight"),
        (lambda tensors: tensors.update({f"{Q_PROJ}.scales": torch.ones(4, 96)}), rf"{Q_PROJ}\.qweight"),
        (lambda tensors: tensors.update({f"{Q_PROJ}.bias": torch.ones(128)}), rf"{Q_PROJ}\.bias"),
        (lambda tensors: tensors.update({f"{Q_PROJ}.weight": torch.ones(128, 128)}), "both quantized and"),
        (lambda tensors: tensors.update({"model.layers.0.mlp.act.scales": torch.ones(192)}), r"act\.scales"),
    ],
)
def test_damage_is_named(gptq, change, named):
    edit_tensors(gptq[0], change)
    with pytest.raises(ValueError, match=named):
        load(gptq[0])


@pytest.mark.parametrize("method", ["bitsandbytes", "exl2", "awq"])
def test_other_methods_and_wrong_labels_are_refused(gptq, method):
    edit_config(gptq[1], quantization_config=awq_config(quant_method=method))
    with pytest.raises(ValueError, match="quant_method"):
        load(gptq[1])


def test_a_plain_load_is_advised_only_where_transformers_knows_the_method(checkpoint, tmp_path, no_other_library):
    foreign, _ = write_model(checkpoint(), tmp_path, {"quant_method": "exl2"}, FORMATS["gptq"][1])
    with pytest.raises(ValueError, match=r"'exl2'.* Quantize the float model instead\.$"):
        load(foreign)
    edit_config(foreign, quantization_config={"quant_method": "eetq"})
    with pytest.raises(ValueError, match="or load this one without DynQuantConfig"):
        load(foreign)
    with pytest.raises(ImportError, match="Install the quantizer's library"):
        reload(foreign)


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 4},
        {"target_bits": 4.25},
        {"target_bits": 3},
        {"max_size": "1MB"},
        {"group_size": 64},
        {"overrides": {"q_proj": 8}},
        {"modules_to_not_convert": ["q_proj"]},
        {"quantize_embeddings": True},
        {"effort": "best"},
        {"calibration": ["text"]},
        {"portable": True},
    ],
    ids=str,
)
def test_option_that_cannot_apply_is_named(gptq, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}=.* cannot apply"):
        load(gptq[0], options=options)


def test_an_option_that_cannot_apply_is_left_out_or_given_to_the_float_model(checkpoint, tmp_path):
    foreign, twin = write_model(checkpoint(), tmp_path, *FORMATS["gptq"])
    options = {"calibration": None, "bits": 8, "modules_to_not_convert": ["q_proj"]}
    left = dict(options)
    for name in ("bits", "modules_to_not_convert"):
        with pytest.raises(ValueError, match=f"Leave {name} out, or pass it with the float model"):
            load(foreign, options=left)
        del left[name]
    assert torch.equal(logits(load(foreign, options=left)), logits(load(foreign)))
    attention = load(twin, options=options).model.layers[0].self_attn
    assert attention.k_proj.bits == 8 and type(attention.q_proj) is torch.nn.Linear


def test_options_that_are_already_true(gptq):
    options = {"bits": 3, "group_size": 32, "calibration": None, "modules_to_not_convert": ["lm_head"]}
    model = load(gptq[0], options=options | {"overrides": {"q_proj": 3}, "backend": "reference"})
    assert model.get_submodule(Q_PROJ).backend == "reference"


def test_the_users_objects_are_left_alone(gptq):
    config, ours = AutoConfig.from_pretrained(gptq[0]), DynQuantConfig()
    for passed in (ours, ours, ours.to_dict()):
        model = AutoModelForCausalLM.from_pretrained(gptq[0], config=config, quantization_config=passed)
        assert isinstance(model.get_submodule(Q_PROJ), QuantLinear)
    assert config.quantization_config == FORMATS["act-order"][0]
    assert ours == DynQuantConfig()
