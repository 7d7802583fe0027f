"""The patches of transformers, and what they do for our own saved models."""

import importlib
import inspect

import pytest
import torch
from transformers import AutoModelForCausalLM, GPTQConfig, core_model_loading, modeling_utils
from transformers.quantizers import auto

from dynquant_hf import DynQuantConfig
from dynquant_hf.hf import dynquant05
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.patches import transformers as patches
from tests.interop.writers import awq_config, by_grid, edit_config, gptq, gptq_config, write_model
from tests.models import load, logits, reload

PATCHED = {
    "get_hf_quantizer": {"config", "quantization_config", "user_agent"},
    "_get_resolved_checkpoint_files": {
        "pretrained_model_name_or_path",
        "variant",
        "use_safetensors",
        "user_agent",
        "download_kwargs",
        "transformers_explicit_filename",
    },
}
OPTIONS = {"target_bits": 5.0, "calibration": None, "modules_to_not_convert": ("o_proj",)}


@pytest.mark.parametrize("name", PATCHED)
def test_upstream_still_has_what_is_patched(name):
    assert PATCHED[name] <= inspect.signature(getattr(modeling_utils, name)).parameters.keys()
    assert f" {name}(" in inspect.getsource(modeling_utils.PreTrainedModel.from_pretrained)


def test_upstream_still_saves_as_the_patch_expects():
    save = modeling_utils.PreTrainedModel.save_pretrained
    assert list(inspect.signature(save).parameters)[:3] == ["self", "save_directory", "is_main_process"]
    for step in ("should_save_on_this_rank", "_upload_modified_files", "barrier_after_gathered_checkpoint_save"):
        assert f"self.{step}(" in inspect.getsource(save)


def test_upstream_still_needs_the_patches(checkpoint, tmp_path, monkeypatch):
    foreign, _ = write_model(checkpoint(), tmp_path, awq_config(), by_grid(gptq))
    for name in PATCHED:
        monkeypatch.setattr(modeling_utils, name, getattr(modeling_utils, name).__wrapped__)
    with pytest.raises(ValueError, match="you are passing a DynQuantConfig"):
        load(foreign)
    edit_config(foreign, quantization_config=None)
    (foreign / "model.safetensors").rename(foreign / "gptq_model-4bit-32g.safetensors")
    with pytest.raises(OSError, match="no file named"):
        load(foreign)


def test_only_our_loads_copy_their_tensors_our_way(checkpoint, monkeypatch):
    assert list(inspect.signature(core_model_loading._materialize_copy).parameters) == ["tensor", "device", "dtype"]
    copied = []
    monkeypatch.setattr(patches, "moved", lambda tensor, *place: copied.append(place) or tensor.to(*place))
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    tensors = len(reload(checkpoint()).state_dict())
    assert not copied
    load(checkpoint(), options={"calibration": None}, dtype=torch.bfloat16, device_map="cpu")
    assert copied == [(torch.device("cpu"), torch.bfloat16)] * tensors


def test_a_second_import_does_not_stack_them():
    importlib.reload(patches).install()
    assert modeling_utils.get_hf_quantizer.__wrapped__ is auto.get_hf_quantizer
    assert not hasattr(modeling_utils._get_resolved_checkpoint_files.__wrapped__, "__wrapped__")


def test_loads_without_our_config_are_untouched(checkpoint, tmp_path):
    foreign, _ = write_model(checkpoint(), tmp_path, awq_config(), by_grid(gptq))
    with pytest.raises(ValueError, match="you are passing a GPTQConfig"):
        reload(foreign, quantization_config=GPTQConfig(4))
    edit_config(foreign, quantization_config=None)
    (foreign / "model.safetensors").rename(foreign / "gptq_model-4bit-32g.safetensors")
    with pytest.raises(OSError, match="no file named"):
        reload(foreign)


def test_an_oddly_named_file_must_be_quantized_and_alone(checkpoint, tmp_path):
    foreign, twin = write_model(checkpoint(), tmp_path, gptq_config(), by_grid(gptq))
    (twin / "model.safetensors").rename(twin / "a.safetensors")
    with pytest.raises(OSError, match="no file named"):
        load(twin)
    (foreign / "model.safetensors").rename(foreign / "a.safetensors")
    (foreign / "b.safetensors").write_bytes((foreign / "a.safetensors").read_bytes())
    with pytest.raises(ValueError, match=r"quantize_config\.json, as in .*model_file_base_name") as error:
        load(foreign)
    (foreign / "quantize_config.json").write_text(str(error.value).rpartition("as in ")[2].rstrip("."))
    assert load(foreign).model.layers[0].mlp.up_proj.bits == 4


def test_another_packages_dynquant_keeps_its_name(monkeypatch):
    dynquant05.register_dynquant05()
    assert auto.AUTO_QUANTIZATION_CONFIG_MAPPING["dynquant"] is dynquant05.DynQuant05Config
    monkeypatch.setitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "dynquant", GPTQConfig)
    dynquant05.register_dynquant05()
    assert auto.AUTO_QUANTIZATION_CONFIG_MAPPING["dynquant"] is GPTQConfig


@pytest.fixture(scope="module")
def saved(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    load(checkpoint(), options=OPTIONS).save_pretrained(path)
    return path


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("options", [{}, OPTIONS])
def test_our_checkpoint_takes_a_plain_config_or_its_own(saved, options):
    model, plain = load(saved, options=options), reload(saved)
    assert model.config.quantization_config == plain.config.quantization_config
    assert torch.equal(logits(model), logits(plain))


def test_backend_applies_on_reload(saved):
    for passed in (DynQuantConfig(backend="reference"), {"quant_method": "dynquant_hf", "backend": "reference"}):
        model = AutoModelForCausalLM.from_pretrained(saved, quantization_config=passed)
        assert model.model.layers[0].mlp.up_proj.backend == "reference"


@pytest.mark.parametrize(
    "options",
    [{"target_bits": 4.25}, {"bits": 2}, {"max_size": "1GB"}, {"effort": "best"}, {"portable": True}],
    ids=str,
)
def test_other_options_are_refused_on_reload(saved, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}=.* cannot apply"):
        load(saved, options=options)


@pytest.mark.filterwarnings("ignore:Packed layers whose weights are changed")
@pytest.mark.parametrize("changed", ["lm_head", "down_proj", ""], ids=["tied", "one kind", "all"])
def test_saving_leaves_the_model_as_it_was(checkpoint, tmp_path, changed):
    model = load(checkpoint(tie_word_embeddings=True), options={"calibration": None, "quantize_embeddings": True})
    with torch.no_grad():
        for name, layer in packed_modules(model).items():
            if name.endswith(changed):
                layer.weight.add_(0.01)

    def state():
        ties, names = dict(model.all_tied_weights_keys), [list(vars(module)) for module in model.modules()]
        return repr(model), list(model.state_dict()), model.config.to_dict(), ties, names, logits(model).tolist()

    before = state()
    model.save_pretrained(tmp_path)
    assert state() == before
    assert torch.allclose(logits(reload(tmp_path)), logits(model), atol=1e-5)
