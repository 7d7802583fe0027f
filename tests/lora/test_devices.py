"""The whole way on the best device here. With a GPU this is the test of training on the CUDA kernels."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model
from torch.distributed.fsdp import MixedPrecisionPolicy

from dynquant_hf import init_lora_from_residual, merge_lora
from dynquant_hf.nn.surgery import packed_modules
from tests.lora.adapters import adapt, assert_near, gradients, lora, twins
from tests.lora.ranks import shard, steps
from tests.models import load, logits, reload, token_ids

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def base(checkpoint):
    model = load(checkpoint(), dtype=torch.bfloat16, device_map=DEVICE)
    assert {layer.backend for layer in packed_modules(model).values()} == {DEVICE}
    return model


def test_gradients_match_the_dequantized_model(base):
    ours, dense = twins(copy.deepcopy(base))
    ours.gradient_checkpointing_enable()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_near(gradients(ours), gradients(dense), 0.08)


@pytest.mark.parametrize("original", [None, False])
def test_a_residual_start_trains_and_merges(base, checkpoint, tmp_path, original):
    def loss(model):
        ids = token_ids(4).to(DEVICE)
        return model.eval()(input_ids=ids, labels=ids).loss.item()

    exact = logits(reload(checkpoint()))
    model = init_lora_from_residual(get_peft_model(copy.deepcopy(base), lora(r=16)))
    assert (logits(model) - exact).norm() < 0.95 * (logits(base) - exact).norm()
    before = loss(model)
    steps(model)
    gain = before - loss(model)
    merged = merge_lora(model, base=original)
    assert gain > 0.1 and before - loss(merged) > 0.75 * gain
    assert {layer.backend for layer in packed_modules(merged).values()} == {DEVICE}
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits(reload(tmp_path, device_map=DEVICE)), logits(merged))


def test_fsdp2_on_one_rank_matches_no_sharding(base, tmp_path, monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        found = steps(shard(adapt(copy.deepcopy(base)), DEVICE, mp_policy=MixedPrecisionPolicy(torch.bfloat16)))
    finally:
        dist.destroy_process_group()
    assert found[-1] < found[0] - 0.1
    assert_near(found, steps(adapt(copy.deepcopy(base))), 0.01)
