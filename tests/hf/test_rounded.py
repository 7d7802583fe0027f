"""Whole checkpoints in FP8, MXFP4 and the formats of bitsandbytes load exactly as a float twin of them does."""

import copy
import json
import re
import shutil
import warnings
import weakref

import huggingface_hub
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
)

from dynquant_hf import evaluate, export, merge_lora
from dynquant_hf.checkpoint import source
from dynquant_hf.checkpoint.reader import Checkpoint
from dynquant_hf.checkpoint.rounded import Rounded
from dynquant_hf.nn.surgery import packed_modules
from tests.checkpoint.rounding import (
    BNB,
    LAYERS,
    MXFP4,
    compressed_config,
    eight_bit,
    four_bit,
    fp8_config,
    gpt_oss,
    scaled,
    transposed,
    write_rounded,
)
from tests.hf.test_architectures import LATENT, small_config
from tests.interop.writers import edit_config, edit_tensors
from tests.lora.adapters import adapt
from tests.models import load, logits, reload, token_ids

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint's weights were already rounded")

Q_PROJ = "model.layers.0.self_attn.q_proj"
QUICK = {"calibration": None, "bits": 4, "group_size": 32}
ONE_BLOCK = {"num_hidden_layers": 1, "max_position_embeddings": 8}
FP8 = (fp8_config(), scaled())
NF4 = (BNB, four_bit(nested=True))


def assert_same(model, twin):
    actual, expected = model.state_dict(), twin.state_dict()
    assert actual.keys() == expected.keys() and packed_modules(model)
    for key, tensor in expected.items():
        assert actual[key].dtype == tensor.dtype and torch.equal(actual[key], tensor), key


def assert_loads_as_twin(paths, options=QUICK, **kwargs):
    model, info = load(paths[0], options=options, output_loading_info=True, **kwargs)
    twin, expected = load(paths[1], options=options, output_loading_info=True, **kwargs)
    assert info == expected
    assert_same(model, twin)
    return model


def save_family(folder, family, original_format=True, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(small_config(family, **changes), dtype=torch.bfloat16)
    model.save_pretrained(folder / "float", save_original_format=original_format)
    return folder / "float"


@pytest.fixture
def fp8(checkpoint, tmp_path):
    return write_rounded(checkpoint(), tmp_path, *FP8)


@pytest.mark.parametrize(("form", "options"), [(FP8, {}), (NF4, {"target_bits": 3.5})])
def test_the_model_is_probed_and_planned_and_the_rounding_is_said_once(checkpoint, tmp_path, form, options):
    paths = write_rounded(checkpoint(**ONE_BLOCK), tmp_path, *form)
    with pytest.warns(UserWarning, match="already rounded, to (FP8|NF4)") as said:
        model = assert_loads_as_twin(paths, options)
        model.save_pretrained(tmp_path / "ours")
        assert_same(reload(tmp_path / "ours"), model)
    assert sum("already rounded" in str(each.message) for each in said) == 1


@pytest.mark.parametrize(
    ("family", "config", "write"),
    [
        ("llama", compressed_config(), scaled((1, None), "_scale")),
        ("llama", {"quant_method": "fbgemm_fp8"}, scaled((1, None), "_scale")),
        ("llama", {"load_in_8bit": True}, eight_bit),
        ("mixtral", fp8_config((48, 48)), scaled((48, 48), scales_as=torch.float8_e8m0fnu)),
        ("mixtral", *NF4),
        ("gpt2", BNB, transposed(four_bit(storage=torch.bfloat16))),
        ("gpt2", BNB, transposed(eight_bit)),
    ],
)
def test_formats(checkpoint, tmp_path, family, config, write):
    assert_loads_as_twin(write_rounded(checkpoint(family), tmp_path, config, write))


@pytest.mark.parametrize(
    ("family", "original_format", "form", "layers"),
    [
        ("gpt_oss", True, (MXFP4, gpt_oss), r"experts\.\w+_proj$"),
        ("deepseek_v3", True, (fp8_config((24, 24)), scaled((24, 24))), r"_proj\w*\.weight$"),
        ("qwen3_moe", False, (fp8_config((32, 32)), scaled((32, 32))), LAYERS),
        ("granitemoe", True, (fp8_config(None), scaled((None, None))), LAYERS),
        ("llama4_text", True, ({"quant_method": "fbgemm_fp8"}, scaled((None, 1), "_scale")), r"experts\.\w+_proj$"),
    ],
)
def test_experts(tmp_path, family, original_format, form, layers):
    changes = {"deepseek_v3": LATENT, "llama4_text": {"intermediate_size_mlp": 64}}.get(family, {})
    paths = write_rounded(save_family(tmp_path, family, original_format, **changes), tmp_path, *form, layers)
    model = assert_loads_as_twin(paths)
    assert logits(model).isfinite().all()
    assert_loads_as_twin(paths, QUICK | {"modules_to_not_convert": ["layers.1"]}, dtype=torch.float32)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("family", "config", "write"),
    [
        ("llama", *FP8),
        ("llama", compressed_config(), scaled((1, None), "_scale")),
        ("llama", {"quant_method": "fbgemm_fp8"}, scaled((1, None), "_scale")),
        ("mixtral", *NF4),
        ("gpt2", BNB, transposed(eight_bit)),
    ],
)
def test_a_reference_needs_no_other_library(checkpoint, tmp_path, no_other_library, family, config, write):
    rounded, twin = write_rounded(checkpoint(family), tmp_path, config, write)
    assert evaluate(reload(twin), rounded, token_ids()).kl == 0


def test_llama4_with_a_module_for_each_expert(tmp_path):
    floats = save_family(tmp_path, "llama4_text", intermediate_size_mlp=64)
    shutil.copytree(floats, tmp_path / "apart")
    write = scaled((1, None), "_scale")

    def split(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            owner, _, bank = key.rpartition(".")
            names = ("gate_proj", "up_proj") if bank == "gate_up_proj" else (bank,)
            for index, expert in enumerate(tensors.pop(key)):
                parts = zip(names, expert.T.chunk(len(names)), strict=True)
                tensors |= {f"{owner}.{index}.{name}.weight": part.contiguous() for name, part in parts}

    edit_tensors(tmp_path / "apart", split)
    rounded, _ = write_rounded(tmp_path / "apart", tmp_path / "a", compressed_config(), write, r"\.experts\.")
    _, twin = write_rounded(floats, tmp_path / "b", {}, transposed(write), r"\.experts\.")
    assert_loads_as_twin((rounded, twin))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_layers_that_stay_float_are_decoded_too(checkpoint, tmp_path, dtype):
    paths = write_rounded(checkpoint("mixtral"), tmp_path, *FP8, r"(?<!norm)\.weight$")
    model = assert_loads_as_twin(paths, QUICK | {"modules_to_not_convert": ["experts", "o_proj"]}, dtype=dtype)
    assert model.model.layers[0].mlp.gate.weight.dtype == model.lm_head.weight.dtype == dtype


def test_a_checkpoint_may_round_only_some_layers_and_experts(checkpoint, tmp_path):
    assert_loads_as_twin(write_rounded(checkpoint("mixtral"), tmp_path, *NF4, r"q_proj|experts\.[12]\.w[12]"))


@pytest.mark.parametrize("embeddings", [False, True])
def test_a_rounded_table_that_is_tied_and_on_disk(checkpoint, tmp_path, embeddings):
    paths = write_rounded(checkpoint(tie_word_embeddings=True), tmp_path, *FP8, rf"embed_tokens|{LAYERS}")
    options = QUICK | {"quantize_embeddings": embeddings}
    model = assert_loads_as_twin(paths, options)
    offloaded = load(paths[0], options=options, device_map={"": "disk"}, offload_folder=tmp_path / "offload")
    torch.testing.assert_close(logits(offloaded), logits(model))


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForSequenceClassification])
def test_other_heads(fp8, auto):
    models = []
    for path in fp8:
        torch.manual_seed(0)
        models.append(load(path, auto, QUICK))
    assert_same(*models)


@pytest.mark.parametrize("form", [FP8, NF4])
def test_a_weight_and_its_scales_may_be_in_different_shards(checkpoint, tmp_path, form):
    paths = write_rounded(checkpoint("mixtral"), tmp_path, *form)
    tensors = load_file(paths[0] / "model.safetensors")
    files = {key: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == file}, paths[0] / file, {"format": "pt"})
    (paths[0] / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (paths[0] / "model.safetensors").unlink()
    model = assert_loads_as_twin(paths, disable_mmap=form is NF4)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = QUICK | {"modules_to_not_convert": ["layers.1.self_attn"]}
    offloaded = load(
        paths[0], options=options, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "offload"
    )
    torch.testing.assert_close(logits(offloaded), logits(load(paths[1], options=options)))
    assert not torch.equal(logits(offloaded), logits(model))


def test_the_first_8_bit_checkpoints_are_pickles_with_words_in_them(checkpoint, tmp_path):
    paths = write_rounded(checkpoint(), tmp_path, {"load_in_8bit": True}, eight_bit)
    tensors = load_file(paths[0] / "model.safetensors")
    torch.save(tensors | {key: "row" for key in tensors if key.endswith("_format")}, paths[0] / "pytorch_model.bin")
    (paths[0] / "model.safetensors").unlink()
    assert_loads_as_twin(paths)


def test_decoded_weights_do_not_pile_up(checkpoint, tmp_path, monkeypatch):
    rounded, _ = write_rounded(checkpoint(max_position_embeddings=8), tmp_path, *FP8)
    decode, storages, counts = Rounded.__getitem__, [], []

    def watched(self, index):
        weight = decode(self, index)
        storages.append(weakref.ref(weight.untyped_storage()))
        counts.append(sum(each() is not None for each in storages))
        return weight

    monkeypatch.setattr(Rounded, "__getitem__", watched)
    load(rounded)
    assert len(counts) >= 14 and 1 <= max(counts) <= 3


def test_scales_for_activations_and_for_float_layers_are_dropped_quietly(fp8):
    ends = ("q_proj.input_scale", "k_proj.activation_scale", "k_scale", "v_proj.output_scale")
    extra = {f"model.layers.0.self_attn.{end}": torch.ones(1) for end in ends}
    extra[f"{Q_PROJ}.weight_zero_point"] = torch.zeros(1, dtype=torch.float8_e4m3fn)
    extra["lm_head.weight_scale_inv"] = torch.full((2, 1), torch.nan)
    edit_tensors(fp8[0], lambda tensors: tensors.update(extra))
    assert_loads_as_twin(fp8)


@pytest.mark.parametrize("field", ["quantization_config", "compression_config"])
def test_a_saved_model_has_none_of_the_settings(checkpoint, tmp_path, field):
    config = compressed_config(kv_cache_scheme={"num_bits": 8})
    paths = write_rounded(checkpoint(), tmp_path, None, scaled((1, None), "_scale"))
    edit_config(paths[0], **{field: config}, expert_dtype="fp4", _pre_quantization_dtype="float16")
    saved = []
    for path in paths:
        model = load(path, options=QUICK)
        for name, each in (("packed", lambda model: model), ("float", lambda model: model.dequantize())):
            each(model).save_pretrained(path / name)
            saved.append(json.loads((path / name / "config.json").read_text()))
    assert saved[:2] == saved[2:]


@pytest.mark.parametrize(
    ("family", "form"), [("llama", FP8), ("gpt2", (BNB, transposed(four_bit()))), ("mixtral", (BNB, eight_bit))]
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*experts")
def test_merge_lora_reads_it_as_the_original(checkpoint, tmp_path, family, form):
    rounded, twin = write_rounded(checkpoint(family), tmp_path, *form)
    model = load(rounded, options=QUICK, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "ours")
    expected = merge_lora(adapt(load(twin, options=QUICK, dtype=torch.bfloat16)), calibration=None)
    shutil.rmtree(twin)
    for each in (model, reload(tmp_path / "ours")):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*already rounded")
            merged = merge_lora(adapt(each), calibration=None)
        assert merged.merge_report.base == str(rounded)
        assert_same(merged, expected)


def test_any_reader_of_its_files_gets_floats(fp8):
    twin = reload(fp8[1])
    weight = Checkpoint(twin, [str(fp8[0] / "model.safetensors")], []).read(f"{Q_PROJ}.weight")
    assert torch.equal(weight, twin.get_parameter(f"{Q_PROJ}.weight"))


def test_settings_that_are_passed_outrank_those_of_the_folder(fp8):
    config = AutoConfig.from_pretrained(fp8[0])
    edit_config(fp8[0], quantization_config=None)
    model = load(fp8[0], options=QUICK, config=config)
    assert_same(model, load(fp8[1], options=QUICK))
    assert config.quantization_config["quant_method"] == "fp8"
    for each, base in ((copy.deepcopy(model), None), (model, fp8[1])):
        assert merge_lora(adapt(each), base=base, calibration=None).merge_report.base == str(base or fp8[0])


@pytest.mark.filterwarnings("ignore:.*experts")
def test_an_export_fits_a_reloaded_model_again_from_it(checkpoint, tmp_path):
    exported = []
    for path in reversed(write_rounded(checkpoint("mixtral", **ONE_BLOCK), tmp_path, *NF4)):
        load(path, options=QUICK).save_pretrained(tmp_path / "ours")
        export(reload(tmp_path / "ours"), tmp_path / "export")
        exported.append(load_file(tmp_path / "export/model.safetensors"))
        for folder in (path, tmp_path / "export"):
            shutil.rmtree(folder)
    torch.testing.assert_close(*exported, rtol=0, atol=0)


def test_a_remembered_plan_depends_on_the_scales_and_on_their_blocks(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("DYNQUANT_CACHE")
    rounded, _ = write_rounded(checkpoint(**ONE_BLOCK), tmp_path, *FP8)

    def remembered():
        load(rounded, options={"calibration": None})
        return len(list(tmp_path.glob("cache/*/plans/*.safetensors")))

    assert remembered() == remembered() == 1
    edit_tensors(rounded, lambda tensors: tensors[f"{Q_PROJ}.weight_scale_inv"].mul_(2))
    assert remembered() == 2
    edit_config(rounded, quantization_config=fp8_config((160, 160)))  # the scales have the same shapes
    assert remembered() == 3


@pytest.mark.parametrize("auto", [AutoPeftModelForCausalLM, AutoModelForCausalLM])
def test_an_adapter_finds_its_base(checkpoint, tmp_path, auto):
    rounded, _ = write_rounded(checkpoint(), tmp_path, *NF4)
    model = adapt(load(rounded, options=QUICK))
    model.save_pretrained(tmp_path / "adapter")
    again = reload(tmp_path / "adapter", auto)
    assert len(packed_modules(again)) == 14 and torch.equal(logits(again), logits(model))


def test_an_original_with_another_scale_is_refused(fp8):
    model = load(fp8[0], options=QUICK)
    edit_tensors(fp8[0], lambda tensors: tensors[f"{Q_PROJ}.weight_scale_inv"].mul_(1.05))
    with pytest.raises(ValueError, match="q_proj has other values"):
        merge_lora(adapt(model), calibration=None)


def test_a_rounded_base_is_said_where_no_load_has_said_it(checkpoint, fp8):
    model = load(checkpoint(), options=QUICK)
    model.config.quantization_config._manifest.source = {}
    with pytest.warns(UserWarning, match="already rounded, to FP8.* base="):
        merge_lora(adapt(copy.deepcopy(model)), base=fp8[0], calibration=None)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*already rounded")
        assert merge_lora(adapt(model), base=checkpoint(), calibration=None).merge_report.base == str(checkpoint())


def test_an_original_on_the_hub_brings_its_config(fp8, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repo, commit = tmp_path / "cache" / "models--example--tiny", "a" * 40
    snapshot = shutil.copytree(fp8[0], repo / "snapshots" / commit)
    model = load("example/tiny", options=QUICK, cache_dir=tmp_path / "cache", revision=commit)
    (snapshot / "config.json").unlink()  # as on a machine that has only the packed model
    monkeypatch.setattr(source, "fetch", lambda name, file, download: shutil.copy(fp8[0] / file, snapshot))
    assert merge_lora(adapt(model), calibration=None).merge_report.base == "example/tiny"


def added(key):
    return lambda tensors: tensors.update({key: torch.ones(128)})


@pytest.mark.parametrize("skip", [[], ["q_proj"]])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(f"{Q_PROJ}.weight_scale_inv"), "q_proj.weight is F8_E4M3 .* no scales"),
        (lambda tensors: tensors.pop(f"{Q_PROJ}.weight"), "lacks the tensor .*q_proj.weight"),
        (lambda tensors: tensors[f"{Q_PROJ}.weight_scale_inv"].fill_(torch.inf), "q_proj.weight .* NaN or infinity"),
        (added(f"{Q_PROJ}.pre_quant_scale"), "pre_quant_scale beside a rounded weight"),
        (added(f"{Q_PROJ}.weight_scale_2"), "weight_scale_2 beside a rounded weight"),
    ],
)
def test_damage_is_named(fp8, change, cause, skip):
    edit_tensors(fp8[0], change)
    with pytest.raises(ValueError, match=cause):
        load(fp8[0], options={"modules_to_not_convert": skip})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "already quantized, as .* shows, but config.json has no quantization_config"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_method='modelopt'.* fp8"),
        (compressed_config(format="nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
    ],
)
def test_a_config_that_cannot_be_followed_is_named(fp8, config, cause):
    edit_config(fp8[0], quantization_config=config)
    with pytest.raises(ValueError, match=cause):
        load(fp8[0])
    if config is None:  # its error says to restore the config
        edit_config(fp8[0], quantization_config=FP8[0])
        assert_loads_as_twin(fp8)


def test_a_float_checkpoint_with_a_stale_config(fp8):
    edit_config(fp8[1], quantization_config=fp8_config())
    with pytest.raises(ValueError, match=re.escape("remove quantization_config from config.json")):
        load(fp8[1])
    edit_config(fp8[1], quantization_config=None)
    assert_loads_as_twin(fp8)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("options", [{"load_in_8bit": True}, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}])
def test_a_model_that_bitsandbytes_saved(checkpoint, tmp_path, family, options):
    pytest.importorskip("bitsandbytes")
    theirs = reload(checkpoint(family), quantization_config=BitsAndBytesConfig(**options))
    theirs.save_pretrained(tmp_path)
    ours = load(tmp_path, options=QUICK | {"modules_to_not_convert": ["0"]})
    first = {key: each for key, each in theirs.dequantize(torch.float32).named_parameters() if ".0." in key}
    for key, expected in first.items():
        expected = expected.T if ".c_" in key and expected.dim() == 2 else expected
        torch.testing.assert_close(ours.get_parameter(key), expected.float(), rtol=1e-3, atol=0)
