"""Each patch does its job, and PEFT still needs it."""

import inspect
import warnings

import peft
import pytest
import torch
from peft import PeftMixedModel, PeftModel, PromptTuningConfig, get_peft_model, prepare_model_for_kbit_training
from peft.tuners.tuners_utils import BaseTuner
from peft.utils.other import ModulesToSaveWrapper
from transformers import AutoConfig, AutoModelForCausalLM

from dynquant_hf import report
from dynquant_hf.lora.experts import bank_wrappers
from dynquant_hf.patches import peft as patches
from tests.lora.adapters import adapt, assert_near, gradients, lora, packed, twins
from tests.models import SIZES, VOCABULARY, load, logits, reload, tiny_model
from tests.patches.test_adapters import ROUTES

PATCHED = {
    (BaseTuner, "inject_adapter"): ["self", "model", "adapter_name"],
    (BaseTuner, "_unload_and_optionally_merge"): ["self", "merge"],
    (PeftModel, "from_pretrained"): ["cls", "model"],
    (PeftMixedModel, "from_pretrained"): ["cls", "model"],
    (PeftModel, "get_nb_trainable_parameters"): ["self"],
    (ModulesToSaveWrapper, "update"): ["self", "adapter_name", "tied_module"],
    (peft.tuners.lora.Linear, "_cast_input_dtype"): ["self", "x", "dtype"],
    (peft.tuners.lora.ParamWrapper, "get_param"): ["self"],
    (peft.tuners.lora.ParamWrapper, "forward"): ["self", "x"],
    (peft.tuners.lora.ParamWrapper, "merge"): ["self", "safe_merge", "adapter_names"],
    (peft.tuners.lora.ParamWrapper, "unmerge"): ["self"],
}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def test_the_patched_methods_keep_their_arguments_and_are_wrapped_once():
    patches.install()
    for (owner, name), leading in PATCHED.items():
        original = getattr(owner, name).__wrapped__
        assert original.__module__.startswith("peft.") and not hasattr(original, "dynquant_wrapper")
        assert list(inspect.signature(original).parameters)[: len(leading)] == leading


def test_peft_still_cannot_copy_a_packed_module_for_training(checkpoint, monkeypatch):
    monkeypatch.setattr(ModulesToSaveWrapper, "update", ModulesToSaveWrapper.update.__wrapped__)
    with pytest.raises(RuntimeError, match="floating point"):
        get_peft_model(packed(checkpoint(), quantize_embeddings=True), lora(modules_to_save=["lm_head"]))


def test_the_borrowed_flag_is_needed_and_read_only_when_preparing(checkpoint):
    readers = [
        name
        for name, module in vars(peft.utils.other).items()
        if inspect.isfunction(module) and "hqq_quantized" in inspect.getsource(module)
    ]
    assert readers == ["prepare_model_for_kbit_training"]
    model = packed(checkpoint())
    patches.mark_quantized(model, False)
    assert not prepare_model_for_kbit_training(model).is_gradient_checkpointing
    assert not hasattr(packed(checkpoint()).dequantize(), "hqq_quantized")


@pytest.mark.parametrize("saved", [False, True])
def test_adapters_on_an_offloaded_model_are_refused_before_any_file_is_touched(checkpoint, tmp_path, saved):
    base = tmp_path / "base"
    (packed if saved else reload)(checkpoint()).save_pretrained(base)
    adapt(packed(checkpoint())).save_pretrained(tmp_path / "lora")
    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(packed(checkpoint()), prompt).save_pretrained(tmp_path / "prompt")
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    placing = {
        "device_map": dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"},
        "offload_folder": tmp_path / "off",
    }

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    for attach in (
        lambda model: get_peft_model(model, lora()),
        lambda model: PeftModel.from_pretrained(model, tmp_path / "lora"),
        lambda model: PeftModel.from_pretrained(model, tmp_path / "prompt"),
        lambda model: model.add_adapter(lora()),
        lambda model: model.load_adapter(tmp_path / "lora"),
    ):
        model = reload(base, **placing) if saved else load(base, options={"calibration": None}, **placing)
        before, expected = files(), logits(model)
        with pytest.raises(ValueError, match=r"layers\.1.* is offloaded"):
            attach(model)
        assert files() == before and torch.equal(logits(model), expected)


@pytest.mark.parametrize("smaller", [{"target_bits": 4}, {"max_size": "400kB"}], ids=str)
def test_a_smaller_model_makes_room_for_an_adapter(checkpoint, tmp_path, smaller):
    placing = {"device_map": "auto", "max_memory": {"cpu": 450_000}, "offload_folder": tmp_path}
    with pytest.raises(ValueError, match="a lower target_bits or max_size makes room"):
        adapt(load(checkpoint(), options={"calibration": None, "target_bits": 8}, **placing))
    options = {"calibration": None, "backend": "reference"} | smaller
    assert_near(*map(gradients, twins(load(checkpoint(), options=options, **placing))))


@pytest.fixture(scope="module")
def shared_expert(tmp_path_factory):
    """A model in which down_proj names both expert banks and linear layers."""
    sizes = SIZES["llama"] | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    config = AutoConfig.for_model(
        "qwen2_moe", vocab_size=VOCABULARY, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, **sizes
    )
    path = tmp_path_factory.mktemp("qwen2_moe")
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return path


@pytest.mark.parametrize("targets", ["all-linear", PROJECTIONS])
@pytest.mark.filterwarnings("ignore:The adapter leaves out")  # as PEFT 0.21 does on the float model
def test_names_that_banks_share_with_layers_act_as_on_the_float_model(shared_expert, targets):
    ours, dense = twins(packed(shared_expert), lora(target_modules=targets))
    assert hasattr(ours.get_base_model().model.layers[0].mlp.shared_expert.down_proj, "lora_A")
    assert_near(gradients(ours), gradients(dense))


def test_a_part_of_a_fused_bank_leaves_the_experts_out_with_a_remedy(shared_expert):
    with pytest.warns(UserWarning, match="target_parameters=.*all the parts of a fused bank or none"):
        assert not bank_wrappers(adapt(packed(shared_expert), lora(target_modules=["q_proj", "gate_proj"])))
    for targets in (["q_proj", "gate_proj", "up_proj"], ["q_proj"]):
        config = lora(target_modules=targets, target_parameters=["experts.down_proj", "experts.gate_up_proj"])
        ours, dense = twins(packed(shared_expert), config)
        assert len(bank_wrappers(ours)) == 2
        assert_near(gradients(ours), gradients(dense))


def test_an_adapter_that_left_the_experts_out_opens_without_them(shared_expert, tmp_path):
    """Earlier releases saved such configs, which PEFT would restate to cover the experts."""
    with pytest.warns(UserWarning, match="leaves out the 2 packed expert banks"):
        model = adapt(packed(shared_expert), lora(target_modules=PROJECTIONS, lora_dropout=0.1)).eval()
    model.peft_config["default"].lora_dropout = 0.0
    model.save_pretrained(tmp_path)
    for route in ROUTES:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            opened = route(packed(shared_expert), tmp_path)
        assert not bank_wrappers(opened) and torch.equal(logits(opened), logits(model))


def test_gradients_pass_through_packed_experts(checkpoint, recwarn):
    config = lora(target_modules=["q_proj", "v_proj"])
    ours, dense = (
        adapt(each, config) for each in (packed(checkpoint("mixtral")), packed(checkpoint("mixtral")).dequantize())
    )
    assert_near(gradients(ours), gradients(dense))
    assert not [warning for warning in recwarn if "expert" in str(warning.message)]


@pytest.mark.parametrize(
    "option",
    [{"target_parameters": ["experts.down_proj"]}, {"modules_to_save": ["experts"]}, {"target_modules": "all-linear"}],
)
def test_experts_that_were_kept_float_are_adapted(checkpoint, option):
    model = packed(checkpoint("mixtral"), modules_to_not_convert=("experts",))
    model = adapt(model, lora(**{"target_modules": ["q_proj"]} | option))
    assert any("experts" in name for name in gradients(model))


def test_adapters_share_one_saved_input_under_autocast(checkpoint):
    def saved_bytes(base):
        model, storages = get_peft_model(base, lora()).train(), {}
        mlp = model.get_base_model().model.layers[0].mlp
        x = torch.randn(512, 128, dtype=torch.bfloat16, requires_grad=True)

        def keep(tensor):
            storages[tensor.data_ptr()] = tensor
            return tensor

        with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
            mlp.gate_proj(x), mlp.up_proj(x)
        return sum(tensor.nbytes for tensor in storages.values() if tensor.shape == x.shape) / x.nbytes

    assert saved_bytes(load(checkpoint(), dtype=torch.bfloat16)) == 1
    assert saved_bytes(tiny_model().bfloat16()) == 2, "PEFT no longer casts; the patch can go"


@pytest.mark.parametrize(("family", "changes"), [("llama", {"tie_word_embeddings": True}), ("mixtral", {})])
def test_parameters_are_counted_as_in_the_float_model(checkpoint, family, changes):
    path = checkpoint(family, **changes)
    ours, original = packed(path, quantize_embeddings=True), reload(path)
    for excluded in (False, True):
        assert ours.num_parameters(exclude_embeddings=excluded) == original.num_parameters(exclude_embeddings=excluded)
    unpatched = type(ours).num_parameters.__wrapped__
    assert list(inspect.signature(unpatched).parameters) == ["self", "only_trainable", "exclude_embeddings"]
    assert unpatched(ours) < original.num_parameters() / 2
    ours, original = (get_peft_model(each, lora(target_modules=["q_proj"])) for each in (ours, original))
    assert ours.get_nb_trainable_parameters() == original.get_nb_trainable_parameters()


@pytest.mark.filterwarnings("ignore:Packed layers whose weights are changed")
def test_the_config_follows_a_merge_into_floats(checkpoint, tmp_path):
    """PEFT's own advice is to save the config again after the model."""
    model = adapt(packed(checkpoint()), lora(target_modules=["q_proj"])).merge_and_unload()
    model.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, options={"backend": "reference"})), logits(model))
    reasons = {layer.reason for layer in report(model).float_layers if "q_proj" in layer.name}
    assert reasons == {"changed after it was packed"}
