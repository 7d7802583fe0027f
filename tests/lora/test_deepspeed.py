"""DeepSpeed on two CPU processes, launched once, against a single process. test_engines.py has the refusals."""

import importlib.util
from dataclasses import replace

import pytest
import torch

from dynquant_hf.nn.surgery import packed_modules
from tests.lora.engines import Run, assert_same_training, train, train_on_ranks
from tests.models import reload

pytestmark = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs deepspeed")


def zero(stage, bf16=False, **options):
    small = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5, "stage3_prefetch_bucket_size": 10**4}
    config = dict.fromkeys(("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_clipping"), "auto")
    config |= {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": stage} | small | options}
    return {"deepspeed": config, "bf16": bf16}


RELEASING = zero(3, stage3_param_persistence_threshold=0)  # by default, tensors as small as these stay gathered
RUNS = {
    "stage 1": Run("llama", zero(1)),
    "stage 2": Run("llama", zero(2)),
    "stage 2, resumed": Run("llama", zero(2), resumes="stage 2"),
    "stage 2, a packed embedding in bfloat16": Run("gpt2", zero(2, bf16=True), {"quantize_embeddings": True}),
    "stage 3, known to a calibrated load": Run("llama", RELEASING, {"calibration": "auto"}, arguments_first=True),
    "stage 3": Run("llama", RELEASING),
    "stage 3, resumed": Run("llama", RELEASING, resumes="stage 3"),
    "stage 3, checkpointed": Run("llama", RELEASING, checkpointing=True),
    "stage 3, bfloat16": Run("llama", zero(3, bf16=True), dtype=torch.bfloat16),
    "stage 3, offloaded": Run("llama", zero(3, offload_param={"device": "cpu"})),
    "stage 3, DoRA": Run("llama", RELEASING, adapter={"use_dora": True}),
    "stage 3, experts": Run("mixtral", RELEASING),
    "stage 3, trellis": Run("llama", RELEASING, {"encoding": "trellis"}),
}


@pytest.fixture(scope="module")
def runs(checkpoint):
    changes = {"gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}}
    return {
        name: replace(run, checkpoint=checkpoint(run.checkpoint, **changes.get(run.checkpoint, {})))
        for name, run in RUNS.items()
    }


@pytest.fixture(scope="module")
def found(runs, tmp_path_factory):
    return train_on_ranks(runs, tmp_path_factory.mktemp("deepspeed"))


@pytest.mark.parametrize("name", RUNS)
def test_zero_matches_one_process(runs, found, name, tmp_path):
    assert (found[name]["wrapper"], found[name]["sharded"]) == ("DeepSpeedEngine", name.startswith("stage 3"))
    assert_same_training(found[name], train(replace(runs[name], resumes=None), tmp_path), runs[name].arguments["bf16"])


@pytest.mark.filterwarnings("error:::dynquant_hf")
@pytest.mark.parametrize("name", ["stage 2", "stage 3"])
def test_the_saved_adapter_finds_its_base(found, name):
    assert packed_modules(reload(found[name]["saved"]))
