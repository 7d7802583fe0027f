"""A recipe rebuilds the same bytes with no probe, or says that it has not."""

import ast
import copy
import io
import itertools
import json
import re
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from dynquant_hf import DynQuantConfig, quantize
from dynquant_hf.calibrate import calibration
from dynquant_hf.checkpoint.original import Unavailable
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.plan import planner
from dynquant_hf.plan.recipe import FILE_NAME, Recipe, recipe_of
from dynquant_hf.refine.trial import Trial
from tests.calibrate.test_parts import normal, saved
from tests.models import load, reload, tiny_model, token_ids

DOWN = "model.layers.0.mlp.down_proj"


def count_work(monkeypatch):
    """How often each costly step is taken."""
    counts = Counter()

    def counted(real, *args):
        counts[real.__name__] += 1
        return real(*args)

    for module, names in {quantize: ["make_draft"], calibration: ["own_text", "measure"], planner: ["price"]}.items():
        for name in names:
            monkeypatch.setattr(module, name, partial(counted, getattr(module, name)))
    monkeypatch.setattr("dynquant_hf.calibrate.discovery._MOST", 8)
    return counts


def keep_feedback(monkeypatch):
    """On a tiny random model, the processor's rounding decides whether it helps. Here each trial beats the last."""
    distances = (0.5**number for number in itertools.count(4))
    monkeypatch.setattr(Trial, "distance", lambda *_: next(distances))


@pytest.fixture
def work(monkeypatch):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not rounded exactly")
        yield count_work(monkeypatch)


def packed_bytes(model):
    layers = packed_modules(model).items()
    return {
        (name, key): each.cpu().numpy().tobytes() for name, it in layers for key, each in it.packed.tensors().items()
    }


def through_a_file(model, folder):
    recipe_of(model).save(folder / FILE_NAME)
    return Recipe.load(folder / FILE_NAME)


def rebuild(path, recipe, auto=AutoModelForCausalLM, calibration=None, **kwargs):
    config = DynQuantConfig._from_recipe(recipe, calibration=calibration)
    return auto.from_pretrained(path, quantization_config=config, device_map="cpu", **kwargs)


@pytest.fixture(scope="module")
def llama(checkpoint):
    """Tests must not change it."""
    return load(checkpoint())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"quantize_embeddings": True, "max_size": "330KB"}),
        ("mixtral", {"overrides": {"v_proj": 8}, "modules_to_not_convert": ["q_proj"]}),
        ("llama", {"calibration": None, "bits": 3}),
        ("llama", {"calibration": token_ids(8, 32)}),
    ],
)
def test_it_gives_the_same_bytes_with_no_work_in_any_dtype(checkpoint, tmp_path, work, family, options):
    model = load(checkpoint(family), options=options, dtype=torch.bfloat16)
    recipe = through_a_file(model, tmp_path)
    work.clear()
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        again = rebuild(checkpoint(family), recipe, dtype=dtype)
        assert packed_bytes(again) == packed_bytes(model) and not work
        assert recipe_of(again).describes(again) and again.config.quantization_config._recipe is None


def test_refinement_is_repeated_on_the_same_text(checkpoint, tmp_path, work):
    path = checkpoint(num_hidden_layers=1)
    model = load(path, options={"effort": "best"})
    recipe = through_a_file(model, tmp_path)
    assert recipe.refined and not recipe.needs_data
    work.clear()
    assert packed_bytes(rebuild(path, recipe)) == packed_bytes(model)
    assert work == {"make_draft": 1, "measure": 1}  # for the couplings


@pytest.mark.parametrize(("kind", "examples"), [("whisper", 8), ("llava", 48)])
def test_compensation_is_repeated_on_the_same_made_up_inputs(kind, examples, tmp_path, work, monkeypatch):
    monkeypatch.setattr("dynquant_hf.calibrate.discovery._MOST", examples)
    keep_feedback(monkeypatch)
    auto, _ = saved(kind, tmp_path)
    model = load(tmp_path, auto)
    recipe = through_a_file(model, tmp_path)
    assert recipe.compensated and not recipe.needs_data
    work.clear()
    assert packed_bytes(rebuild(tmp_path, recipe, auto)) == packed_bytes(model)
    assert work == {"make_draft": 1}


@pytest.mark.parametrize("kind", ["llama", "vit"])
def test_error_feedback_on_the_users_data_asks_for_it_again(kind, checkpoint, tmp_path, work):
    if kind == "llama":
        path, auto, data = checkpoint(num_hidden_layers=1), AutoModelForCausalLM, token_ids(16, 32)
    else:
        path, auto, data = tmp_path, saved(kind, tmp_path)[0], {"pixel_values": normal(8, 3, 16, 16)}
    model = load(path, auto, {"portable": True, "target_bits": 5, "calibration": data})
    recipe = through_a_file(model, tmp_path)
    assert recipe.needs_data and not recipe.findings.text
    with pytest.raises(ValueError, match="Pass the same data again") as error:
        rebuild(path, recipe, auto)
    if kind == "vit":
        options = ast.literal_eval(re.search("{.*}", str(error.value))[0])
        again = reload(path, auto, quantization_config=DynQuantConfig(calibration=data, **options))
        assert packed_bytes(again) == packed_bytes(model)
    assert packed_bytes(rebuild(path, recipe, auto, data)) == packed_bytes(model)


def test_feedback_that_cannot_be_repeated_here_is_loaded_from_a_saved_model(checkpoint, tmp_path, work, monkeypatch):
    keep_feedback(monkeypatch)
    path = checkpoint(num_hidden_layers=1, max_position_embeddings=8)
    model = load(path, options={"portable": True, "bits": 4})
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("dynquant_hf.calibrate.draft.free_bytes", lambda device: 0)
    with pytest.raises(ValueError, match=r"cannot be repeated: .* save it there with save_pretrained"):
        rebuild(path, recipe_of(model))
    assert packed_bytes(reload(tmp_path)) == packed_bytes(model)


def test_other_bytes_are_never_given_in_silence(llama, checkpoint):
    recipe = recipe_of(llama)
    skewed = replace(recipe, col_rms=recipe.col_rms | {DOWN: recipe.col_rms[DOWN].flip(1)})
    with pytest.warns(UserWarning, match=f"1 of 14 layers, such as {DOWN}, are not rounded exactly"):
        assert not recipe.describes(rebuild(checkpoint(), skewed))


def test_another_model_is_refused(llama, checkpoint, tmp_path):
    with pytest.raises(ValueError, match=r"another model: model.layers.1.* is not packed in this one") as error:
        rebuild(checkpoint(num_hidden_layers=1), recipe_of(llama))
    dtype = re.search("dtype='(.*)'", str(error.value))[1]
    assert packed_bytes(rebuild(checkpoint(), recipe_of(llama), dtype=dtype)) == packed_bytes(llama)
    other = tiny_model()
    other.get_submodule(DOWN).weight.data[77, 5] += 0.01
    other.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{DOWN} has other weights"):
        rebuild(tmp_path, recipe_of(llama))


def test_a_damaged_or_newer_file_is_named(llama, tmp_path):
    path, data = tmp_path / FILE_NAME, recipe_of(llama).to_bytes()
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (0, 200, len(data) // 2, len(data) - 1)]
    for damaged in (b"", data[:-1], b"version https://git-lfs.github.com/spec/v1", *flipped):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{FILE_NAME} is damaged"):
            Recipe.load(path)
    path.write_bytes(data)
    save_file(load_file(path), tmp_path / "newer", {"format_version": "2"})
    with pytest.raises(ValueError, match="upgrade"):
        Recipe.load(tmp_path / "newer")


def test_it_follows_copies_and_stays_out_of_saved_models(llama, checkpoint, tmp_path):
    recipe, twin, pickled = recipe_of(llama), copy.deepcopy(llama), io.BytesIO()
    assert recipe_of(twin) is recipe and str(checkpoint().parent).encode() not in recipe.to_bytes()
    torch.save(twin, pickled)
    thawed = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    assert recipe_of(thawed).chosen == recipe.chosen and recipe_of(thawed).describes(thawed)
    twin.save_pretrained(tmp_path)
    assert (
        "recipe" not in json.dumps([each.name for each in tmp_path.iterdir()]) + (tmp_path / "config.json").read_text()
    )
    assert recipe_of(reload(tmp_path)) is None
    assert recipe_of(thawed.dequantize()) is None
    tuned = peft.get_peft_model(twin, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    assert recipe_of(tuned).describes(tuned)
    assert not recipe.describes(tuned.merge_and_unload())


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_statistics_come_from_memory_or_the_cache_or_a_probe(family, checkpoint, tmp_path, monkeypatch, work):
    def values(model):
        work.clear()
        return {name: (each.inputs.tolist(), float(each.cost)) for name, each in quantize.statistics_of(model).items()}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("DYNQUANT_CACHE", "1")
    model = load(checkpoint(family), options={"target_bits": 5})
    model.save_pretrained(tmp_path / "saved")
    wanted, saved_model = values(model), reload(tmp_path / "saved")
    assert wanted.keys() == packed_modules(model).keys() and not work
    assert values(saved_model) == wanted and not work["measure"]
    monkeypatch.setenv("DYNQUANT_CACHE", "0")
    assert values(saved_model) == wanted and work["measure"] == 1
    with pytest.raises(Unavailable):
        quantize.statistics_of(saved_model, base=False)
