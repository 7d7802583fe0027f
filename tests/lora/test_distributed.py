"""Two gloo processes on loopback, launched once, against a single process."""

import copy
import inspect
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

from dynquant_hf import merge_lora
from dynquant_hf.nn.surgery import packed_modules
from tests.lora.adapters import adapt, assert_near
from tests.lora.engines import Run, assert_same_training, train
from tests.lora.launch import launch
from tests.lora.ranks import OPTIONS, TRELLIS, steps
from tests.lora.training import losses, trainer_for
from tests.models import load, reload


@pytest.fixture(scope="module")
def ranks(checkpoint, tmp_path_factory):
    return launch("tests.lora.ranks", checkpoint(tie_word_embeddings=True), folder=tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def base(checkpoint):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the ranks: another count may sum in another order
    try:
        return load(checkpoint(tie_word_embeddings=True), options=OPTIONS)
    finally:
        torch.set_num_threads(threads)


def test_every_rank_quantizes_to_the_same_bytes(ranks, base):
    for found in ranks:
        torch.testing.assert_close(found["base"], base.state_dict(), rtol=0, atol=0)


def test_ddp_under_trainer_matches_one_process(ranks, base, tmp_path):
    model = adapt(copy.deepcopy(base))
    assert ranks[0]["wrapper"] == "DistributedDataParallel"
    assert ranks[0]["ddp"] == pytest.approx(losses(trainer_for(model, tmp_path)), abs=2e-3)
    torch.testing.assert_close(ranks[0]["adapter"], ranks[1]["adapter"], rtol=0, atol=0)
    assert_near(ranks[0]["adapter"], {name: model.state_dict()[name] for name in ranks[0]["adapter"]}, 0.01)


def test_fsdp2_shards_packed_tensors_and_matches_one_process(ranks, base):
    expected = steps(adapt(copy.deepcopy(base)))
    assert expected[-1] < expected[0] - 0.1
    for way, tolerance in {"fsdp": 1e-4, "accelerate": 1e-4, "mixed": 0.005}.items():
        assert_near({way: (ranks[0][way] + ranks[1][way]) / 2}, {way: expected}, tolerance)
    assert [2 * found["held"] for found in ranks] == [sum(m.nbytes for m in packed_modules(base).values())] * 2


def test_fsdp2_under_trainer_matches_one_process(ranks, checkpoint, tmp_path):
    found = ranks[0]["trainer"]
    assert found["wrapper"].startswith("FSDP") and found["sharded"]
    assert_same_training(found, train(Run(checkpoint(tie_word_embeddings=True), options=OPTIONS), tmp_path))


def test_fsdp2_shards_a_trellis(ranks, checkpoint):
    expected = steps(adapt(load(checkpoint(tie_word_embeddings=True), options=TRELLIS)))
    assert_near((ranks[0]["trellis"] + ranks[1]["trellis"]) / 2, expected, 2e-3)  # threads may round the base otherwise


@pytest.mark.filterwarnings("error:::dynquant_hf")
@pytest.mark.parametrize("saved", ["sharded", "ddp/checkpoint-4"])
def test_an_adapter_that_the_ranks_saved_finds_and_checks_its_base(ranks, saved):
    folder = Path(ranks[0]["folder"], saved)
    assert packed_modules(reload(folder))
    with pytest.warns(UserWarning, match="not the packed base"):
        load(folder, options={"bits": 8, "calibration": None})


def test_a_sharded_model_is_not_merged(ranks):
    assert all("is sharded" in found["merging"] for found in ranks)
    assert merge_lora(reload(Path(ranks[0]["folder"], "sharded")), calibration=None).merge_report.base


def test_accelerate_still_calls_the_function_that_is_wrapped():
    assert "fsdp2_prepare_model(" in inspect.getsource(Accelerator._prepare_fsdp2)


def test_only_old_torch_is_patched():
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    patched = hasattr(FSDPParam.init_dtype_attrs, "dynquant_wrapper")
    assert patched == (torch.__version__ < "2.13")
    assert patched or "is_floating_point" in inspect.getsource(FSDPParam.init_dtype_attrs)
