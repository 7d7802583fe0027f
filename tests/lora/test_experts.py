"""LoRA on packed experts, against stock PEFT on a float model with the same weights."""

import copy
import warnings
from functools import cache

import pytest
import torch
from peft import IA3Config, get_peft_model
from peft.tuners.lora import ParamWrapper
from transformers import AutoModelForCausalLM

from dynquant_hf import QuantExperts, merge_lora, report
from dynquant_hf.lora.experts import bank_wrappers
from dynquant_hf.nn.surgery import packed_modules, unpack_model
from tests.generate.running import check, decoder
from tests.lora.adapters import adapt, assert_near, gradients, lora, nudge
from tests.models import logits, token_ids

BANKS = ["experts.gate_up_proj", "experts.down_proj"]
PROJECTIONS = ["q_proj", "gate_proj", "up_proj", "down_proj"]
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
}


def on_banks(**options):
    return lora(**{"target_modules": [], "target_parameters": BANKS} | options)


@cache
def _bases(family, chosen, streams):
    packed = decoder(family, streams=streams, num_hidden_layers=1, num_experts_per_tok=chosen, **FAMILIES[family])
    unpack_model(unpacked := copy.deepcopy(packed))
    stock = AutoModelForCausalLM.from_config(unpacked.config)
    stock.load_state_dict(unpacked.state_dict())
    return packed, stock, unpacked


def bases(family="mixtral", chosen=2, streams=False):
    """A packed model, and a float one that its own class has built."""
    return copy.deepcopy(_bases(family, chosen, streams)[:2])


def adapted(config, *args, device="cpu", **kwargs):
    return [adapt(each, config, size=0.05).to(device) for each in bases(*args, **kwargs)]


def exact(model):
    """In train mode no activation is rounded."""
    return logits(model.train())


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("family", "config", "streams"),
    [
        ("mixtral", lora(), False),
        ("mixtral", on_banks(target_parameters=["down_proj"], use_rslora=True), True),
        ("qwen3_moe", lora(target_modules=PROJECTIONS), True),
        ("granitemoe", on_banks(target_modules=["v_proj"], rank_pattern={"down_proj": 3}), False),
        ("gpt_oss", on_banks(target_parameters=[*BANKS, "gate_up_proj_bias"]), False),
    ],
)
def test_the_adapter_and_its_gradients_are_those_on_the_float_model(device, family, config, streams):
    ours, stock = adapted(config, family, streams=streams, device=device)
    assert ours.peft_config == stock.peft_config
    found = gradients(ours)
    assert any("experts.lora_A" in name for name in found)
    assert sum(isinstance(each, QuantExperts) for each in ours.modules()) == 2
    assert_near(found, gradients(stock))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_dequantized_model_nests_its_adapters_in_the_same_order(family):
    stock, unpacked = ([name for name, _ in each.named_parameters()] for each in _bases(family, 2, False)[1:])
    assert [name for name in unpacked if "experts" in name] == [name for name in stock if "experts" in name]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    ours, stock = adapted(lora(), device=device)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours.enable_input_require_grads()
    assert_near(gradients(ours), gradients(stock))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_autocast(device, dtype, tolerance):
    """Every expert is chosen, so that no rounding changes the routing."""
    ours, stock = adapted(on_banks(), chosen=4, device=device)
    with torch.autocast(device, dtype):
        found = gradients(ours)
    assert_near(found, gradients(stock), tolerance)


def test_compiled_code_has_no_graph_break():
    ours, stock = adapted(on_banks())
    blocks = [each.get_base_model().model.layers[0].mlp.train() for each in (ours, stock)]
    blocks[0] = torch.compile(blocks[0], fullgraph=True, backend="eager")
    x = torch.randn(1, 16, 64, generator=torch.Generator().manual_seed(0))
    assert_near(*(block(x).detach() for block in blocks))


def test_no_update_of_a_bank_is_built_or_saved(monkeypatch):
    for name in ("get_delta_weight", "get_delta_factors"):
        monkeypatch.setattr(ParamWrapper, name, None)
    model, sizes = adapt(bases()[0], on_banks()), []

    def note(tensor):
        sizes.append(tensor.numel() * tensor.is_floating_point())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        gradients(model, token_ids(1, 8))
    assert max(sizes) < 4 * 64 * 96


def test_several_adapters_are_switched_joined_and_disabled():
    models = adapted(on_banks())
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("other", on_banks(r=2))
        model.add_adapter("attention", lora(target_modules=["q_proj"]))
        nudge(nudge(model, 1, 0.05, "other"), 2, 0.05, "attention")
    for active in (["other"], ["attention"], ["default", "other"]):
        for model in models:
            model.base_model.set_adapter(active)
        assert_near(*map(gradients, models))
    with models[0].disable_adapter():
        assert torch.equal(exact(models[0]), exact(bases()[0]))
    with pytest.raises(ValueError, match="mixed"):
        models[0].eval()(token_ids(), adapter_names=["default", "other"])


def test_generate_applies_the_adapter(device):
    ours, stock = adapted(on_banks(init_lora_weights=False), chosen=4, device=device)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = ours.train().generate(input_ids=token_ids(2, 4).to(device), **options)
    assert_near(torch.stack(found.logits, 1).cpu(), logits(stock, found.sequences)[:, 3:-1])
    assert "because its experts have an adapter" in report(ours).generation
    assert not any("base_layer" in layer.name for layer in report(ours).layers)


def test_a_merge_gives_experts_their_fused_step_back():
    model = adapt(bases(chosen=4)[0], on_banks()).eval()
    assert "merge it with merge_lora" in report(model).generation
    check(merge_lora(model, base=False, calibration=None))


@pytest.mark.filterwarnings("ignore:Packed layers whose weights are changed")
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_merges_of_peft(device, family):
    ours, _ = adapted(on_banks(target_parameters=BANKS[:1]), family, device=device)
    expected, unadapted = exact(ours), exact(bases(family)[0].to(device))
    ours.merge_adapter(safe_merge=True)
    assert_near(exact(ours), expected)
    with ours.disable_adapter():
        assert_near(exact(ours), unadapted, 1e-5 * (device == "cuda"))  # fused blocks round otherwise there
    assert torch.equal(exact(ours), expected)
    assert torch.equal(exact(copy.deepcopy(ours).unload()), unadapted)
    merged = ours.merge_and_unload()
    assert not any(isinstance(each, QuantExperts) for each in packed_modules(merged).values())
    assert_near(exact(merged), expected)


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("qwen3_moe", lora(target_modules=PROJECTIONS, lora_dropout=0.1), "with lora_dropout=0.1. To"),
        ("qwen3_moe", lora(target_modules=PROJECTIONS, use_dora=True), "with use_dora=True. To"),
        ("qwen3_moe", lora(target_modules=PROJECTIONS, init_lora_weights="orthogonal"), "'orthogonal'. To"),
        ("mixtral", IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=[]), "IA3Model. To"),
        ("granitemoe", lora(), "around them. To"),
    ],
)
def test_experts_that_peft_cannot_reach_are_left_out_with_a_remedy(family, config, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = adapt(bases(family)[0], config)
    (message,) = (str(each.message) for each in caught)
    assert "leaves out the 2 packed" in message and cause in message and str(sorted(BANKS)) in message
    assert not any("experts" in name for name in gradients(model))
    ours, stock = adapted(on_banks(target_modules=config.target_modules), family)
    assert len(bank_wrappers(ours)) == 2
    assert_near(gradients(ours), gradients(stock))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, r"layers\.0\.mlp\.experts\..* with use_dora=True\. Use a"),
        ({"modules_to_save": ["experts"]}, "modules_to_save has 'experts'.*modules_to_not_convert"),
        ({"modules_to_save": ["lp"]}, "modules_to_save has 'lp'"),
    ],
)
def test_what_cannot_be_trained_is_refused(options, message):
    model = bases()[0]
    with pytest.raises(ValueError, match=message):
        get_peft_model(model, on_banks(**options))
    assert torch.equal(exact(model), exact(bases()[0]))


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "target_modules": ["q_proj"], "target_parameters": None}])
def test_a_refused_model_trains_without_the_option_or_without_the_experts(options):
    model, stock = bases()
    with pytest.raises(ValueError, match="without that, or leave the experts out"):
        get_peft_model(model, on_banks(use_dora=True))
    assert_near(*(gradients(adapt(each, on_banks(**options))) for each in (model, stock)))


def test_peft_still_needs_a_float_parameter(monkeypatch):
    model = adapt(bases()[0], on_banks())
    monkeypatch.setattr(ParamWrapper, "forward", ParamWrapper.forward.__wrapped__)
    with pytest.raises(ValueError, match="does not have a parameter"):
        logits(model)
