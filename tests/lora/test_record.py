"""An adapter finds the packed base that it was trained on, and says so when it gets another."""

import copy
import json
import shutil
import warnings
from contextlib import contextmanager

import pytest
import torch
import transformers
from peft import (
    AutoPeftModelForCausalLM,
    AutoPeftModelForSequenceClassification,
    PeftModel,
    PromptTuningConfig,
    get_peft_model,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaForCausalLM, pipeline

from dynquant_hf import DynQuantConfig, init_lora_from_residual, merge_lora, quantize
from dynquant_hf.lora.record import FILE_NAME, FILES
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.plan import planner
from dynquant_hf.plan.recipe import Recipe
from tests.checkpoint.rounding import fp8_config, scaled, write_rounded
from tests.interop import writers
from tests.lora.adapters import adapt, lora, nudge
from tests.lora.training import ARGUMENTS, ROWS, trainer_for
from tests.models import VOCABULARY, load, logits, reload, tiny_model, token_ids, word_tokenizer
from tests.patches.test_adapters import ROUTES

SMALL = {"hidden_size": 64, "intermediate_size": 128}
OPTIONS = {"calibration": token_ids(4, 32), "target_bits": 4.6}
OTHER_BASE = "not the packed base that the adapter .* was trained on"
OPENERS = {
    "AutoPeftModel": lambda folder, **options: reload(folder, AutoPeftModelForCausalLM, **options),
    "AutoModel": reload,
    "AutoModel, begun before our import": lambda folder, **options: AutoModelForCausalLM.from_pretrained.__wrapped__(
        AutoModelForCausalLM, folder, device_map="cpu", **options
    ),
    "own class": lambda folder, **options: reload(folder, LlamaForCausalLM, **options),
    "pipeline": lambda folder, **options: (
        pipeline(
            "text-generation", str(folder), tokenizer=word_tokenizer(), device_map="cpu", model_kwargs=options
        ).model
    ),
}


@contextmanager
def silent():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="dynquant_hf")
        warnings.filterwarnings("ignore", "The checkpoint's weights were already rounded")
        yield


def assert_same(found, expected):
    """The same packed bytes, and the same outputs with the adapter."""
    ours, theirs = ([each.packed.tensors() for each in packed_modules(model).values()] for model in (found, expected))
    assert theirs
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert torch.equal(logits(found), logits(expected.eval()))


@pytest.fixture(scope="module")
def source(checkpoint):
    return checkpoint(**SMALL)


@pytest.fixture(scope="module")
def base(source):
    """Calibrated on data that a later load does not have, so only the record can give these bytes."""
    return load(source, options=OPTIONS)


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    model, folder = adapt(copy.deepcopy(base)), tmp_path_factory.mktemp("adapter")
    with silent():
        model.save_pretrained(folder)
    return model, folder


@pytest.fixture
def no_probe(monkeypatch):
    monkeypatch.setattr(quantize, "calibrate", None)
    monkeypatch.setattr(quantize, "make_draft", None)


@pytest.mark.parametrize("way", OPENERS)
def test_the_base_is_rebuilt_with_no_probe(saved, no_probe, way):
    with silent():
        assert_same(OPENERS[way](saved[1]), saved[0])


@pytest.mark.parametrize("kind", ["saved", "gptq", "fp8", "portable", "bfloat16", "experts"])
@pytest.mark.filterwarnings("ignore:The adapter leaves out")
def test_every_kind_of_base(checkpoint, source, base, tmp_path, kind):
    if kind == "saved":
        base.save_pretrained(tmp_path / "base")
        model = reload(tmp_path / "base")
    elif kind == "gptq":
        model = load(writers.write_model(source, tmp_path, writers.gptq_config(), writers.by_grid(writers.gptq))[0])
    elif kind == "fp8":
        model = load(write_rounded(source, tmp_path, fp8_config(), scaled())[0], options={"calibration": None})
    elif kind == "portable":
        model = load(checkpoint(num_hidden_layers=1, **SMALL), options={"portable": True, "target_bits": 5})
    elif kind == "bfloat16":
        model = load(source, options={"calibration": None, "bits": 8}, dtype=torch.bfloat16)
    else:
        model = load(checkpoint("mixtral"), options={"calibration": None, "bits": 8, "quantize_embeddings": True})
    model.add_adapter(lora(target_modules=["q_proj"]))
    nudge(model).save_pretrained(tmp_path / "adapter")
    with silent():
        assert_same(reload(tmp_path / "adapter"), model)


def test_named_adapters_and_a_reopened_one_that_is_saved_again(base, tmp_path, no_probe):
    model = adapt(copy.deepcopy(base))
    model.add_adapter("other", lora(r=2))
    nudge(model, adapter="other").save_pretrained(tmp_path / "first")
    assert_same(reload(tmp_path / "first"), model)
    model.set_adapter("other")
    assert_same(reload(tmp_path / "first", adapter_kwargs={"subfolder": "other"}, adapter_name="mine"), model)
    assert_same(reload(tmp_path / "first", AutoPeftModelForCausalLM, subfolder="other"), model)
    reload(tmp_path / "first/other", AutoPeftModelForCausalLM, is_trainable=True).save_pretrained(tmp_path / "second")
    again, info = reload(tmp_path / "second", output_loading_info=True)
    assert_same(again, model)
    assert not info["missing_keys"]


def test_a_prompt_that_is_saved_as_bin(base, tmp_path, no_probe):
    model = get_peft_model(copy.deepcopy(base), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    model.save_pretrained(tmp_path, safe_serialization=False)
    assert_same(reload(tmp_path, AutoPeftModelForCausalLM), model)


@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_a_trainers_checkpoints_and_its_final_save(base, tmp_path, no_probe, library):
    if library == "trl":
        trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
        data = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in ROWS])
        (tokenizer := word_tokenizer()).add_special_tokens({"eos_token": "w2", "pad_token": "w0"})
        config = trl.SFTConfig(str(tmp_path), bf16=False, **ARGUMENTS)
        trainer = trl.SFTTrainer(
            copy.deepcopy(base), config, train_dataset=data, processing_class=tokenizer, peft_config=lora()
        )
    else:
        trainer = trainer_for(adapt(copy.deepcopy(base)), tmp_path)
    with silent():
        trainer.train()
        trainer.save_model(tmp_path / "final")
        for folder in ("checkpoint-4", "final"):
            again = reload(tmp_path / folder, AutoPeftModelForCausalLM)
            torch.testing.assert_close(
                again.state_dict(), trainer.model.state_dict(), rtol=0, atol=0, check_dtype=False
            )
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize("way", OPENERS)
def test_an_explicit_config_wins_and_is_told_that_it_gives_another_base(saved, way):
    with pytest.warns(UserWarning, match=f"{OTHER_BASE}: about .*% of its weights.*no quantization_config"):
        model = OPENERS[way](saved[1], quantization_config=DynQuantConfig(bits=8, calibration=None))
    assert {each.bits for each in packed_modules(model).values()} == {8}


def test_the_same_widths_from_other_calibration_are_another_base(source, tmp_path):
    own, other = (
        load(source, options={"bits": 4, "group_size": 64, "calibration": token_ids(4, 32, seed)}) for seed in (0, 1)
    )
    adapt(copy.deepcopy(own)).save_pretrained(tmp_path)
    for attach in ROUTES:
        with silent():
            attach(copy.deepcopy(own), tmp_path)
        with pytest.warns(UserWarning, match=OTHER_BASE):
            attach(copy.deepcopy(other), tmp_path)


def test_one_other_layer_is_noticed(base, saved):
    model, name = copy.deepcopy(base), "model.layers.1.mlp.up_proj"
    model.get_submodule(name).codes.data = model.get_submodule(name).codes.roll(1, 0)
    with pytest.warns(UserWarning, match=f"most weights of {name} have other values"):
        PeftModel.from_pretrained(copy.deepcopy(model), saved[1])
    model.get_submodule(name).become_float()
    with pytest.warns(UserWarning, match=f"{name} is packed in only one"):
        PeftModel.from_pretrained(model, saved[1])


def test_a_device_that_rounds_a_few_weights_differently_gives_no_warning(saved, monkeypatch):
    fit, generator = planner.Plan.fit, torch.Generator().manual_seed(0)

    def roughly(plan, target, weight):
        return fit(plan, target, weight * (1 + 3e-4 * torch.randn(weight.shape, generator=generator)))

    monkeypatch.setattr(planner.Plan, "fit", roughly)
    with silent():
        again = reload(saved[1])
    pairs = zip(packed_modules(again).values(), packed_modules(saved[0]).values(), strict=True)
    assert sum(not torch.equal(ours.codes, theirs.codes) for ours, theirs in pairs) > 7


def test_another_backends_fit_is_the_same_base(saved):
    config = DynQuantConfig._from_recipe(Recipe.load(saved[1] / FILES[1]), backend="reference")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = reload(saved[0].get_base_model().name_or_path, quantization_config=config)
    with silent():
        PeftModel.from_pretrained(model, saved[1])


def test_only_a_residual_start_warns_on_a_float_base(source, base, saved, tmp_path):
    with silent():
        PeftModel.from_pretrained(reload(source), saved[1])
    model = init_lora_from_residual(get_peft_model(copy.deepcopy(base), lora()), calibration=None)
    model.save_pretrained(tmp_path / "first")
    with silent():
        assert_same(again := reload(tmp_path / "first"), model)
    again.save_pretrained(tmp_path / "second")
    with pytest.warns(UserWarning, match="it is float.*results here are wrong"):
        PeftModel.from_pretrained(reload(source), tmp_path / "second")


def test_a_base_from_a_merge_cannot_be_rebuilt_and_the_advice_works(base, tmp_path):
    merged = merge_lora(adapt(copy.deepcopy(base)), calibration=None)
    merged.save_pretrained(tmp_path / "merged")
    with pytest.warns(UserWarning, match="cannot be rebuilt .* as by a merge"):
        (model := adapt(merged)).save_pretrained(tmp_path / "adapter")
    with pytest.warns(UserWarning, match="cannot be rebuilt.*saved copy with PeftModel.from_pretrained"):
        reload(tmp_path / "adapter")
    with silent():
        assert_same(PeftModel.from_pretrained(reload(tmp_path / "merged"), tmp_path / "adapter"), model)


def test_a_base_that_was_refined_on_the_users_data_needs_it_again(checkpoint, tmp_path):
    options = {"effort": "best", "calibration": token_ids(16, 32), "target_bits": 5}
    with pytest.warns(UserWarning, match="refined on calibration data"):
        (model := adapt(load(checkpoint(num_hidden_layers=1, **SMALL), options=options))).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="pass the quantization_config that it was trained with"):
        reload(tmp_path)
    with silent():
        assert_same(reload(tmp_path, quantization_config=DynQuantConfig(**options)), model)


def test_a_saved_base_that_was_overwritten_needs_a_copy(source, base, tmp_path):
    for name in ("base", "copy"):
        base.save_pretrained(tmp_path / name)
    (model := adapt(reload(tmp_path / "base"))).save_pretrained(tmp_path / "adapter")
    load(source, options={"calibration": None, "bits": 8}).save_pretrained(tmp_path / "base")
    with pytest.warns(UserWarning, match=f"{OTHER_BASE}.*onto a saved copy"):
        reload(tmp_path / "adapter", AutoPeftModelForCausalLM)
    with silent():
        assert_same(PeftModel.from_pretrained(reload(tmp_path / "copy"), tmp_path / "adapter"), model)


def test_a_checkpoint_that_has_changed_is_refused(source, tmp_path):
    shutil.copytree(source, tmp_path / "float")
    adapt(load(tmp_path / "float", options={"calibration": None})).save_pretrained(tmp_path / "adapter")
    tiny_model(seed=1, **SMALL).save_pretrained(tmp_path / "float")
    with pytest.raises(ValueError, match="has other weights"):
        reload(tmp_path / "adapter")


def test_pefts_own_files_are_as_for_a_float_base_and_ours_hold_no_path(source, saved, tmp_path):
    adapt(reload(source)).save_pretrained(tmp_path)
    assert {file.name for file in saved[1].iterdir()} == {file.name for file in tmp_path.iterdir()} | set(FILES)
    ours, stock = (json.loads((folder / "adapter_config.json").read_text()) for folder in (saved[1], tmp_path))
    assert ours | {"target_modules": 0} == stock | {"target_modules": 0}
    assert not [name for name in FILES if source.parent.name.encode() in (saved[1] / name).read_bytes()]


@pytest.mark.parametrize("way", OPENERS)
def test_an_adapter_with_no_record_loads_as_it_always_has(source, saved, tmp_path, way):
    shutil.copytree(saved[1], tmp_path / "old", ignore=shutil.ignore_patterns(*FILES))
    with silent():
        assert torch.equal(logits(OPENERS[way](tmp_path / "old")), logits(adapt(reload(source))))


def test_a_record_that_another_adapter_was_saved_over_is_not_used(source, saved, tmp_path):
    folder = shutil.copytree(saved[1], tmp_path / "adapter")
    adapt(reload(source), size=0.01).save_pretrained(folder)
    with pytest.warns(UserWarning, match="saved with other adapter weights"):
        assert not packed_modules(reload(folder))
    (folder / FILE_NAME).unlink()
    with silent():
        reload(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:100], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"place":{}', '"place":{"trust_remote_code":true}'), "place is not valid"),
        (lambda text: text.replace('q_proj":[', 'q_proj":[1.0,'), "samples is not valid"),
        (lambda text: text.replace('"format_version":1', '"format_version":2'), "upgrade"),
    ],
)
def test_a_damaged_record_is_named(saved, tmp_path, change, message):
    file = shutil.copytree(saved[1], tmp_path / "adapter") / FILE_NAME
    file.write_text(change(file.read_text()))
    with pytest.raises(ValueError, match=f"{FILE_NAME}.*{message}"):
        reload(file.parent)
    file.unlink()
    assert reload(file.parent).active_adapters()


def test_a_record_as_windows_saves_it_and_a_missing_recipe(saved, tmp_path):
    file = shutil.copytree(saved[1], tmp_path / "adapter") / FILE_NAME
    file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_same(reload(file.parent), saved[0])
    file.with_name(FILES[1]).unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {FILES[1]}"):
        reload(file.parent)
    with silent():
        assert_same(reload(file.parent, quantization_config=DynQuantConfig(**OPTIONS)), saved[0])


@pytest.mark.parametrize("labels", ["ab", "abc"])
def test_a_classifier_gets_its_labels_and_not_those_of_its_base(source, tmp_path, labels):
    if len(labels) != 2 and transformers.__version__.startswith("5.17."):
        pytest.skip("this transformers cannot replace the head of a model that it quantizes")
    auto, labels = AutoModelForSequenceClassification, dict(enumerate(labels))
    reload(source, auto, id2label={0: "no", 1: "yes"}, pad_token_id=0).save_pretrained(tmp_path / "base")
    head = {"id2label": labels, "ignore_mismatched_sizes": True}
    model = reload(tmp_path / "base", auto, quantization_config=DynQuantConfig(calibration=None), **head)
    (model := adapt(model, lora(task_type="SEQ_CLS"))).save_pretrained(folder := tmp_path / "adapter")
    piped = pipeline("text-classification", str(folder), tokenizer=word_tokenizer(), device_map="cpu").model
    for found in (reload(folder, AutoPeftModelForSequenceClassification), reload(folder, auto), piped):
        assert_same(found, model)
        assert found.config.id2label == labels
    chosen = dict(enumerate("xyz"[: len(labels)]))
    assert reload(folder, auto, **head | {"id2label": chosen}).config.id2label == chosen


@pytest.mark.parametrize("trained", [{}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [VOCABULARY]}])
def test_a_base_grows_to_the_vocabulary_of_its_adapter(base, tmp_path, trained):
    (model := copy.deepcopy(base)).resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    (model := adapt(model, lora(**trained)).eval()).save_pretrained(tmp_path)
    ids = torch.tensor([[3, VOCABULARY, VOCABULARY + 7]])
    for opener in ("AutoPeftModel", "AutoModel"):
        assert torch.equal(logits(OPENERS[opener](tmp_path), ids), logits(model, ids))


def test_a_base_that_is_gone_is_named(saved, source, tmp_path):
    file = shutil.copytree(saved[1], tmp_path / "adapter") / "adapter_config.json"
    settings = json.loads(file.read_text())
    file.write_text(json.dumps(settings | {"base_model_name_or_path": "/gone/base"}))
    for opener in ("AutoPeftModel", "AutoModel"):
        with pytest.raises(OSError, match=r"base, /gone/base, cannot be read.* as base_model_name_or_path"):
            OPENERS[opener](file.parent)
    file.write_text(json.dumps(settings | {"base_model_name_or_path": str(shutil.copytree(source, tmp_path / "new"))}))
    assert_same(reload(file.parent), saved[0])
