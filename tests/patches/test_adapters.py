"""A saved adapter is loaded in full or refused, by every route. Each test also shows that its patch still applies."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, import_utils
from safetensors.torch import save_file
from transformers import Trainer, TrainingArguments

from tests.lora.adapters import adapt, assert_near, lora, packed
from tests.models import logits, reload


def with_peft(model, folder):
    return PeftModel.from_pretrained(model, folder)


def as_second(model, folder):
    model = get_peft_model(model, lora(target_modules=["q_proj"]))
    model.load_adapter(folder, "second")
    model.set_adapter("second")
    return model


def with_transformers(model, folder):
    model.load_adapter(str(folder))
    return model


ROUTES = [with_peft, as_second, with_transformers]


@pytest.fixture(scope="module")
def per_expert(tmp_path_factory):
    """An adapter for the tiny Mixtral, from when every expert was a module."""
    folder, generator = tmp_path_factory.mktemp("per_expert"), torch.Generator().manual_seed(0)
    LoraConfig(r=2, target_modules=["q_proj", "w1", "w2", "w3"]).save_pretrained(folder)
    shapes = {"self_attn.q_proj": (128, 128)}
    for expert in range(4):
        stem = f"block_sparse_moe.experts.{expert}"
        shapes |= {f"{stem}.w1": (64, 128), f"{stem}.w2": (128, 64), f"{stem}.w3": (64, 128)}
    tensors = {
        f"base_model.model.model.layers.{block}.{name}.{half}.weight": 0.05 * torch.randn(shape, generator=generator)
        for block in range(2)
        for name, (n, k) in shapes.items()
        for half, shape in (("lora_A", (2, k)), ("lora_B", (n, 2)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.filterwarnings("error::UserWarning")
def test_packed_experts_take_weights_in_the_older_layout(checkpoint, per_expert, route):
    expected = logits(with_peft(packed(checkpoint("mixtral")).dequantize(), per_expert))
    assert_near(logits(route(packed(checkpoint("mixtral")), per_expert)), expected)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": ["q_proj"]}, "has no place.*has the targets that it was trained with"),
        ({"lora_dropout": 0.05}, "with lora_dropout=0.05.*can be removed from its adapter_config"),
    ],
)
def test_weights_that_packed_experts_cannot_take_are_refused(checkpoint, per_expert, tmp_path, route, changes, message):
    shutil.copytree(per_expert, tmp_path, dirs_exist_ok=True)
    replace(LoraConfig.from_pretrained(per_expert), **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"holds weights for experts.*{message}"):
        route(packed(checkpoint("mixtral")), tmp_path)
    settings = json.loads((file := tmp_path / "adapter_config.json").read_text())
    del settings["lora_dropout"]
    file.write_text(json.dumps(settings | {"target_modules": ["q_proj", "w1", "w2", "w3"]}))
    expected = logits(with_peft(packed(checkpoint("mixtral")).dequantize(), per_expert))
    assert_near(logits(route(packed(checkpoint("mixtral")), tmp_path)), expected)


def test_float_experts_take_their_weights_after_a_reload(checkpoint, per_expert, tmp_path):
    packed(checkpoint("mixtral"), modules_to_not_convert=("experts",)).save_pretrained(tmp_path / "base")
    expected = logits(with_peft(reload(tmp_path / "base").dequantize(), per_expert))
    shutil.copytree(per_expert, tmp_path / "adapter")
    config = LoraConfig.from_pretrained(per_expert)
    config.base_model_name_or_path = str(tmp_path / "base")
    config.save_pretrained(tmp_path / "adapter")
    assert_near(logits(reload(tmp_path / "adapter").train()), expected)
    for route in (with_peft, with_transformers):
        assert_near(logits(route(reload(tmp_path / "base"), per_expert).train()), expected)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.filterwarnings("ignore:Packed layers whose weights are changed")
def test_embeddings_saved_with_an_adapter_replace_packed_ones(checkpoint, tmp_path, route):
    trained = adapt(packed(checkpoint(), quantize_embeddings=True).dequantize(), lora(target_modules=["q_proj"]))
    trained.get_input_embeddings().weight.data.neg_()
    trained.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_near(logits(route(packed(checkpoint(), quantize_embeddings=True), tmp_path)), logits(trained))


@pytest.mark.parametrize("route", ROUTES)
def test_the_magnitudes_of_dora_and_whole_modules_are_loaded(checkpoint, tmp_path, route):
    (trained := adapt(packed(checkpoint()), lora(use_dora=True, modules_to_save=["lm_head"]))).save_pretrained(tmp_path)
    assert_near(logits(route(packed(checkpoint()), tmp_path)), logits(trained))


def test_an_old_torchao_does_not_stop_an_adapter(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "torchao.py").touch()
    (tmp_path / "torchao-0.10.0.dist-info").mkdir()
    (tmp_path / "torchao-0.10.0.dist-info/METADATA").write_text("Name: torchao\nVersion: 0.10.0\n")
    model = packed(checkpoint())
    monkeypatch.syspath_prepend(tmp_path)
    import_utils.is_torchao_available.cache_clear()
    try:
        assert adapt(model).get_nb_trainable_parameters()[0]
    finally:
        import_utils.is_torchao_available.cache_clear()


def test_trainer_uses_one_of_several_visible_gpus(checkpoint, tmp_path, recwarn):
    def make(model):
        arguments = TrainingArguments(tmp_path, report_to=[], per_device_train_batch_size=3, use_cpu=True)
        arguments._n_gpu = 2
        return Trainer(model, arguments, train_dataset=[{"input_ids": [5, 6]}] * 9)

    ours, stock = make(adapt(packed(checkpoint()))), make(adapt(reload(checkpoint())))
    assert [len(next(iter(each.get_train_dataloader()))["input_ids"]) for each in (ours, stock)] == [3, 6]
    assert ours._wrap_model(ours.model) is ours.model
    assert isinstance(stock._wrap_model(stock.model), torch.nn.DataParallel)
    assert sum("torchrun" in str(warning.message) for warning in recwarn) == 1
