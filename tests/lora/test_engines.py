"""What DeepSpeed, FSDP1 and vLLM are refused, shown without them, and FSDP2 under Trainer on a GPU."""

import inspect
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from peft import PeftModel
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers.generation import utils as generation
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.patches import deepspeed, trl
from tests.lora import adapters
from tests.lora.adapters import adapt, assert_near, lora
from tests.lora.engines import FSDP2, Run, assert_same_training, train_on_ranks
from tests.lora.ranks import shard, steps
from tests.lora.training import trainer_for
from tests.models import load, reload, word_tokenizer

packed = partial(adapters.packed, backend="auto")  # the reference backend takes seconds to quantize


@contextmanager
def standing_in_for_deepspeed(version="0.20.4"):
    """Gives the list of the parameters that it is told to gather for another module."""
    registered = []
    zero = SimpleNamespace(register_external_parameter=lambda module, parameter: registered.append(parameter))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "deepspeed", SimpleNamespace(__version__=version, zero=zero))
        yield registered


def hand_over(model, precision="no", ranks=2, version="0.20.4", **zero):
    """What reached the engine."""
    plugin = SimpleNamespace(deepspeed_config={"zero_optimization": {"stage": 3} | zero})
    accelerator = SimpleNamespace(deepspeed_plugin=plugin, num_processes=ranks, mixed_precision=precision)
    with standing_in_for_deepspeed(version) as registered:
        return deepspeed.prepare(lambda *_: SimpleNamespace(registered=registered), accelerator, "optimizer", model)


@pytest.mark.parametrize(
    ("zero", "message", "advised"),
    [
        ({"zero_quantized_weights": True}, "Remove that option", {}),
        ({"zero_quantized_nontrainable_weights": True}, "Remove that option", {}),
        ({"offload_param": {"device": "nvme"}}, "offload_param to 'cpu'", {"offload_param": {"device": "cpu"}}),
    ],
)
def test_zero_3_options_that_need_floats_are_refused(checkpoint, zero, message, advised):
    model = adapt(packed(checkpoint()), lora(use_dora=True))
    with pytest.raises(ValueError, match=message):
        hand_over(model, "bf16", **zero)
    assert {layer.float_dtype for layer in packed_modules(model).values()} == {torch.float32}
    assert hand_over(model, **advised) and hand_over(model, stage=2, **zero)
    assert hand_over(reload(checkpoint()), **zero)


def test_zero_3_is_refused_a_packed_embedding(checkpoint):
    model = adapt(packed(checkpoint(), quantize_embeddings=True))
    with pytest.raises(ValueError, match=r"embed_tokens is packed.*quantize_embeddings=False.*stage 2"):
        hand_over(model)
    assert hand_over(model, "bf16", stage=2)
    assert model.get_input_embeddings()(torch.tensor([3])).dtype == torch.bfloat16


def test_zero_3_needs_a_deepspeed_that_gathers_integers(checkpoint):
    model = adapt(packed(checkpoint()))
    with pytest.raises(ValueError, match=r"deepspeed>=0\.19\.3"):
        hand_over(model, version="0.19.2")
    assert hand_over(model, version="0.19.2", ranks=1) and hand_over(model, version="0.19.2", stage=2)
    assert hand_over(model, version="0.19.10+abcdef")


def test_zero_3_gathers_a_weight_for_an_adapter_that_reads_it(checkpoint):
    assert not hand_over(adapt(packed(checkpoint()))).registered
    model = adapt(packed(checkpoint()), lora(use_dora=True))
    assert set(hand_over(model).registered) == {each for each in model.parameters() if not each.is_floating_point()}


def test_a_load_inside_zero_init_is_refused(checkpoint, monkeypatch):
    state = SimpleNamespace(zero_init_context=1)
    monkeypatch.setitem(sys.modules, "deepspeed.runtime.zero.partition_parameters", state)
    with pytest.raises(ValueError, match="Call from_pretrained outside it"):
        load(checkpoint())
    assert reload(checkpoint())
    state.zero_init_context = 0
    assert packed_modules(load(checkpoint(), options={"calibration": None}))


def test_calibration_does_not_wait_for_other_ranks_under_zero_3(checkpoint, monkeypatch):
    seen = []
    monkeypatch.setattr(generation, "is_deepspeed_zero3_enabled", lambda: seen.append(is_deepspeed_zero3_enabled()))
    path, config = checkpoint(num_hidden_layers=1), SimpleNamespace(is_zero3=lambda: True)
    monkeypatch.setattr("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", lambda: config)
    with standing_in_for_deepspeed():
        load(path, device_map=None, options={"backend": "cpu"})
    assert seen and not any(seen) and is_deepspeed_zero3_enabled()


def test_accelerate_still_hands_models_to_deepspeed_through_the_wrapped_method():
    assert "self._prepare_deepspeed(*args)" in inspect.getsource(Accelerator.prepare)
    assert "deepspeed.initialize" in inspect.getsource(Accelerator._prepare_deepspeed.__wrapped__)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def fsdp1(model, **options):
    policy = ModuleWrapPolicy([transformers.models.llama.modeling_llama.LlamaDecoderLayer])
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, use_orig_params=True, device_id=cpu, **options)


@pytest.mark.filterwarnings("ignore:FSDP is switching", "ignore:.*has both parameters")
def test_fsdp1_is_refused_only_where_it_would_flatten_packed_tensors(checkpoint, one_rank, monkeypatch):
    expected, model = steps(adapt(packed(checkpoint()))), adapt(packed(checkpoint()))
    *others, last = packed_modules(model).values()
    for options in ({}, {"ignored_modules": others}):
        with pytest.raises(ValueError, match=r"FSDP1 shards only float parameters.*fully_shard"):
            fsdp1(model, **options)
    assert_near(steps(shard(model)), expected)

    model = adapt(packed(checkpoint()))
    assert_near(steps(fsdp1(model, ignored_modules=iter(packed_modules(model).values()))), expected)
    assert fsdp1(reload(checkpoint()))
    monkeypatch.setattr(FullyShardedDataParallel, "__init__", FullyShardedDataParallel.__init__.__wrapped__)
    with pytest.raises(ValueError, match="integer dtype"):
        FullyShardedDataParallel(last, device_id=torch.device("cpu"))


def online_trainer(name, model, folder, adapter=None, **changes):
    library, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer, data = word_tokenizer(), datasets.Dataset.from_dict({"prompt": ["w5 w6 w7"] * 2})
    tokenizer.pad_token = tokenizer.eos_token = "w2"
    sizes = {"max_steps": 1, "per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 4}
    config = getattr(library, f"{name}Config")(str(folder), use_cpu=True, bf16=False, save_strategy="no", **sizes)
    vars(config).update(changes)

    def reward(completions, **_):
        return [float(index) for index in range(len(completions))]

    kind = getattr(library, f"{name}Trainer")
    return kind(model, reward, config, data, processing_class=tokenizer, peft_config=adapter)


@pytest.fixture
def no_vllm(monkeypatch):
    """Whatever is installed, no test starts vLLM or looks for its server."""
    backend = pytest.importorskip("trl.generation.vllm_generation")
    monkeypatch.setattr(backend, "is_vllm_available", lambda **_: False)
    return backend


@pytest.mark.parametrize(("name", "mode"), [("GRPO", "server"), ("GRPO", "colocate"), ("RLOO", "colocate")])
def test_use_vllm_is_refused(checkpoint, tmp_path, no_vllm, name, mode):
    with pytest.raises(ValueError, match="Set use_vllm=False"):
        online_trainer(name, packed(checkpoint()), tmp_path, lora(), use_vllm=True, vllm_mode=mode)


def test_the_refused_model_trains_without_vllm(checkpoint, tmp_path, no_vllm):
    model = adapt(packed(checkpoint()))
    with pytest.raises(ValueError, match="Set use_vllm=False"):
        online_trainer("GRPO", model, tmp_path, use_vllm=True)
    before = {name: each.clone() for name, each in model.named_parameters() if each.requires_grad}
    online_trainer("GRPO", model, tmp_path).train()
    assert not any(torch.equal(model.get_parameter(name), each) for name, each in before.items())


def test_the_refusal_says_how_to_undo_the_reference_adapter(checkpoint, tmp_path, no_vllm):
    model = adapt(packed(checkpoint()))
    with pytest.raises(ValueError, match=r"delete_adapter\('ref'\)"):
        online_trainer("GRPO", model, tmp_path, use_vllm=True, beta=0.04)
    model.delete_adapter("ref")
    assert online_trainer("GRPO", model, tmp_path, beta=0.04).train().global_step


def test_use_vllm_is_left_to_other_models_and_other_trainers(checkpoint, tmp_path, no_vllm):
    trainer = trainer_for(adapt(packed(checkpoint())), tmp_path)
    trainer.args.use_vllm = True
    transformers.Trainer(trainer.model, trainer.args)
    with pytest.raises(ImportError, match="vLLM is not available"):
        online_trainer("GRPO", reload(checkpoint()), tmp_path, lora(), use_vllm=True)


def test_use_vllm_is_refused_an_adapter_that_was_loaded_frozen(checkpoint, tmp_path, no_vllm, monkeypatch):
    adapt(packed(checkpoint())).save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.Trainer, "__init__", inspect.unwrap(transformers.Trainer.__init__))
    model = PeftModel.from_pretrained(load(checkpoint(), options={"calibration": None}), tmp_path)
    with pytest.raises(ValueError, match="Set use_vllm=False"):
        online_trainer("GRPO", model, tmp_path, use_vllm=True)


def test_trl_would_still_leave_the_adapter_out(checkpoint, no_vllm):
    sender = object.__new__(no_vllm.VLLMGeneration)
    sender.model, sender._dist = adapt(packed(checkpoint())), SimpleNamespace(is_fsdp=False, gather_params=nullcontext)
    sent = [name for name, _ in sender._iter_named_params() if "q_proj" in name]
    assert sent and not any(name.endswith("weight") for name in sent)


def test_an_asynchronous_trainer_may_sync_only_the_adapter(checkpoint, monkeypatch):
    module, model = pytest.importorskip("trl.trainer.async_grpo_trainer"), adapt(packed(checkpoint()))
    trl.check_trainer(module.AsyncGRPOTrainer, model, None)
    assert "self._init_lora_sync(model)" in inspect.getsource(module.AsyncGRPOTrainer.__init__)
    trainer, server = object.__new__(module.AsyncGRPOTrainer), {"lora_config": None}
    trainer.vllm_client = SimpleNamespace(wait_for_server_ready=lambda: None, get_server_info=lambda: server)
    trainer.args = trainer._adapter_name = trainer._lora_name = trainer._lora_dir = None
    monkeypatch.setattr(module, "logger", SimpleNamespace(info=print))
    monkeypatch.setattr(module, "select_adapter_sync", lambda info, *_: info["lora_config"] is not None)
    with pytest.raises(ValueError, match="--enable-lora"):
        trainer._init_lora_sync(model)
    assert trainer._init_lora_sync(adapt(reload(checkpoint()))) is False
    server["lora_config"] = {"max_lora_rank": 8}
    assert trainer._init_lora_sync(model) is True


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_fsdp2_under_trainer_on_a_gpu_matches_no_sharding(checkpoint, tmp_path):
    bf16 = {"bf16": True}
    plain = Run(checkpoint(tie_word_embeddings=True), bf16, {"quantize_embeddings": True}, dtype=torch.bfloat16)
    sharded = replace(plain, arguments=FSDP2 | bf16)
    from_rank_0 = FSDP2 | bf16 | {"fsdp_config": {"version": 2, "cpu_ram_efficient_loading": True}}
    runs = {
        "plain": plain,  # first, because accelerate leaves FSDP switched on
        "sharded": sharded,
        "checkpointed": replace(sharded, checkpointing=True),
        "resumed": replace(sharded, resumes="sharded"),
        "sent by rank 0": replace(plain, arguments=from_rank_0, arguments_first=True),
    }
    found = train_on_ranks(runs, tmp_path, ranks=1, gpu=True)
    expected = found.pop("plain")
    assert not expected["sharded"]
    for each in found.values():
        assert each["wrapper"].startswith("FSDP") and each["sharded"] and each["backends"] == {"cuda"}
        assert_same_training(each, expected, in_16_bits=True)
    assert packed_modules(reload(found["sharded"]["saved"], device_map="cuda"))
