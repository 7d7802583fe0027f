"""Statistics of a fine-tune do not depend on how its batches are run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainerState, TrainingArguments

from dynquant_hf import DynQuantCallback, report, track_statistics
from dynquant_hf.calibrate.store import FILE_NAME, StoredStatistics, recorded
from dynquant_hf.plan.select import select
from tests.models import load, logits, tiny_model, token_ids
from tests.weights import relative_error

LAYER = "model.layers.1.mlp.down_proj"
IDS = token_ids(4, 12)


def record(model, folder, batches=(IDS,), scale=1.0, pad=0):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.0)
    with track_statistics(model, folder):
        for ids in batches:
            padded = torch.nn.functional.pad(ids, (0, pad))
            labels = padded.masked_fill(padded == 0, -100)
            (
                model(input_ids=padded, attention_mask=padded != 0, labels=labels, use_cache=False).loss * scale
            ).backward()
        optimizer.step()
    return StoredStatistics.load(folder).layers


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, layer in expected.items():
        assert relative_error(actual[name].inputs, layer.inputs) < 1e-4, name
        assert relative_error(actual[name].outputs, layer.outputs) < 1e-4, name


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("statistics")
    return folder, record(tiny_model(), folder)


def test_they_are_the_second_moments(plain):
    model, seen = tiny_model(), []
    model.get_submodule(LAYER).register_forward_hook(lambda _, args, out: seen.extend([args[0], out]))
    (grad,) = torch.autograd.grad(model(IDS, labels=IDS).loss, seen[1])
    layer, squares = plain[1][LAYER], grad.square().mean((0, 1))
    torch.testing.assert_close(layer.inputs[0], seen[0].square().mean((0, 1)))
    torch.testing.assert_close(layer.outputs / layer.outputs.sum(), squares / squares.sum())
    assert os.listdir(plain[0]) == [FILE_NAME]


@pytest.mark.parametrize("options", [{"batches": IDS.split(2)}, {"scale": 4096.0}, {"pad": 5}])
def test_accumulation_scaling_and_padding(plain, tmp_path, options):
    assert_same(record(tiny_model(), tmp_path, **options), plain[1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(plain, tmp_path, reentrant):
    model = tiny_model()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(record(model, tmp_path, pad=3), plain[1])


def test_an_overflowed_step_is_dropped_and_no_hook_stays(plain, tmp_path):
    model = tiny_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with track_statistics(model, tmp_path):
        for scale in (torch.inf, 1.0):
            (model(IDS, labels=IDS).loss * scale).backward()
            optimizer.zero_grad()
            optimizer.step()
    assert_same(StoredStatistics.load(tmp_path).layers, plain[1])
    assert not model.get_submodule(LAYER)._forward_hooks
    with pytest.raises(RuntimeError, match="No statistics"), track_statistics(model, tmp_path / "none"):
        logits(model)


def test_two_ranks(plain, tmp_path):
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run(
        [sys.executable, "-m", *launch, "-m", "tests.calibrate.test_tracking", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    assert_same(StoredStatistics.load(tmp_path).layers, plain[1])


@pytest.mark.parametrize(("family", "packed"), [("gpt2", True), ("mixtral", True), ("mixtral", False)])
def test_the_callback_on_a_lora_run_guides_a_new_load(checkpoint, tmp_path, family, packed):
    base = load(checkpoint(family)) if packed else tiny_model(family)
    model = get_peft_model(base, LoraConfig(target_modules=["c_attn", "q_proj", "v_proj"]))
    arguments = TrainingArguments(tmp_path / "run", max_steps=2, use_cpu=True, save_strategy="no", disable_tqdm=True)
    data = [{"input_ids": ids, "labels": ids} for ids in IDS]
    Trainer(model, arguments, train_dataset=data, callbacks=[DynQuantCallback(tmp_path / "statistics")]).train()
    guided = load(checkpoint(family), options={"calibration": str(tmp_path / "statistics")})
    assert 4.2 < report(guided).bits_per_weight <= 4.25
    assert not torch.equal(logits(guided), logits(load(checkpoint(family))))
    assert relative_error(logits(guided), logits(tiny_model(family))) < 0.3


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"family": "gpt2"}, "its type is 'llama'"),
        ({"intermediate_size": 160}, "gate_proj has 128 inputs and 192 outputs"),
        ({"num_hidden_layers": 1}, "it has a layer model.layers.1"),
        ({"seed": 1}, "unrelated"),
    ],
)
def test_another_models_statistics_are_refused(checkpoint, plain, other, cause):
    with pytest.raises(ValueError, match=f"of another model: .*{cause}"):
        load(checkpoint(**other), options={"calibration": plain[0]})


def test_damaged_statistics_can_be_recorded_again(checkpoint, tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"cut")
    with pytest.raises(ValueError, match="record the statistics again"):
        load(checkpoint(), options={"calibration": tmp_path})
    record(tiny_model(), tmp_path)
    assert report(load(checkpoint(), options={"calibration": tmp_path})).layers


def test_a_newer_or_absent_file_is_refused(checkpoint, plain, tmp_path):
    with pytest.raises(ValueError, match=f"holds no {FILE_NAME}"):
        load(checkpoint(), options={"calibration": tmp_path})
    save_file(load_file(plain[0] / FILE_NAME), tmp_path / FILE_NAME, {"format_version": "2"})
    with pytest.raises(ValueError, match="format_version='2'"):
        load(checkpoint(), options={"calibration": tmp_path})


if __name__ == "__main__":  # one rank of test_two_ranks
    torch.distributed.init_process_group("gloo")
    own = IDS.chunk(2)[torch.distributed.get_rank()]
    record(torch.nn.parallel.DistributedDataParallel(tiny_model()), sys.argv[1], [own])
    torch.distributed.destroy_process_group()


def test_a_resumed_run_adds_to_the_earlier_statistics(tmp_path):
    first, second = record(tiny_model(), tmp_path / "a"), record(tiny_model(), tmp_path / "b", [token_ids(seed=1)])
    model, callback = tiny_model().train(), DynQuantCallback(tmp_path / "a")
    callback.on_train_begin(None, TrainerState(global_step=3), None, model=model)
    model(token_ids(seed=1), labels=token_ids(seed=1)).loss.backward()
    callback.on_step_end()
    callback.on_train_end()
    found = StoredStatistics.load(tmp_path / "a").layers[LAYER]
    assert relative_error(found.inputs, 0.75 * first[LAYER].inputs + 0.25 * second[LAYER].inputs) < 1e-4
    assert relative_error(found.outputs, 0.75 * first[LAYER].outputs + 0.25 * second[LAYER].outputs) < 1e-4


def test_a_tied_table_is_not_priced_without_its_head(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    targets = select(model, None, (), embeddings=True).targets
    record(model, tmp_path)
    assert "model.embed_tokens" in recorded(tmp_path, model, targets, None)
    stored = StoredStatistics.load(tmp_path)
    del stored.layers["lm_head"], stored.sketches["lm_head"]
    stored.save(tmp_path)
    assert "model.embed_tokens" not in recorded(tmp_path, model, targets, None)
