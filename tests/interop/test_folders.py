"""Older tools keep their settings beside config.json, and give their weight files other names."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.interop import writers
from tests.interop.test_loading import FORMATS, assert_matches, shard
from tests.interop.writers import (
    Grid,
    by_grid,
    edit_config,
    gptq_config,
    write_model,
)
from tests.models import load

pytestmark = pytest.mark.filterwarnings("error::UserWarning:dynquant_hf", "error::UserWarning:transformers.quantizers")


@pytest.mark.parametrize(
    ("file", "base"),
    [
        ("model.safetensors", None),
        ("gptq_model-4bit-32g.safetensors", None),
        ("gptq_model-4bit-32g.bin", None),
        ("named.safetensors", "named"),
        ("named.safetensors.index.json", "named"),
        ("unnamed-4bit.safetensors", "stale"),
        ("unnamed-4bit.pt", None),
    ],
)
@pytest.mark.parametrize("in_config", [False, True])
def test_old_autogptq_folder(checkpoint, tmp_path, file, base, in_config):
    def write(name, shape, seed):
        grid = Grid.random(shape, sym=True, order=seed, seed=seed)
        return writers.gptq(grid, "gptq", "autogptq") | {"bias": torch.zeros(shape[0]).half()}, grid.weight()

    settings = {"bits": 4, "group_size": 32, "desc_act": True, "sym": True, "model_file_base_name": base}
    foreign, twin = write_model(checkpoint(), tmp_path, settings if in_config else None, write)
    (foreign / "quantize_config.json").write_text(json.dumps(settings))
    if file.endswith(".json"):
        shard(foreign, base)
    elif file.endswith(".safetensors"):
        (foreign / "model.safetensors").rename(foreign / file)
    else:
        torch.save(load_file(foreign / "model.safetensors"), foreign / file)
        (foreign / "model.safetensors").unlink()
    model, info = load(foreign, output_loading_info=True)
    assert not any(info.values())
    assert_matches(model, twin, 14)


def test_settings_that_config_json_lacks_are_taken_from_beside_it(checkpoint, tmp_path):
    settings = gptq_config()
    short = {field: value for field, value in settings.items() if "format" not in field}
    foreign, twin = write_model(checkpoint(), tmp_path, short, by_grid(writers.gptq))
    beside = foreign / "quantize_config.json"
    beside.write_text(json.dumps(short | {"checkpoint_format": "gptq_v2"}))
    assert_matches(load(foreign), twin, 14)
    beside.write_text(json.dumps(settings | {"rotation": "hadamard"}))
    with pytest.raises(ValueError, match="rotation"):
        load(foreign)
    beside.write_text(json.dumps(settings))
    edit_config(foreign, quantization_config=short | {"checkpoint_format": "gptq"})
    with pytest.raises(ValueError, match=r"config\.json gives .*'gptq'.* quantize_config\.json as .*'gptq_v2'"):
        load(foreign)
    edit_config(foreign, quantization_config=short | {"checkpoint_format": "gptq_v2"})
    assert_matches(load(foreign), twin, 14)


@pytest.mark.parametrize("in_config", [True, False], ids=["both files", "quantize_config.json"])
@pytest.mark.parametrize(
    ("version", "sym", "advice"),
    [
        ("gptq", False, {"meta": {"quantizer": "gptqmodel"}}),
        ("gptq_v2", False, {"checkpoint_format": "gptq_v2"}),
        ("gptq_v2", True, {"checkpoint_format": "gptq_v2"}),
    ],
)
def test_a_wrong_label_is_corrected_in_each_file(checkpoint, tmp_path, in_config, version, sym, advice):
    def label(settings):
        edit_config(foreign, quantization_config=settings if in_config else None)
        (foreign / "quantize_config.json").write_text(json.dumps(settings))

    foreign, twin = write_model(checkpoint(), tmp_path, None, by_grid(partial(writers.gptq, version=version), sym=sym))
    label(wrong := gptq_config(checkpoint_format="gptq", sym=sym, meta={}))
    with pytest.raises(ValueError, match=r"of config\.json and in quantize_config\.json, in each that exists"):
        load(foreign)
    label(wrong | advice)
    assert_matches(load(foreign), twin, 14)


def test_old_folder_in_the_hub_cache(checkpoint, tmp_path):
    foreign, twin = write_model(checkpoint(), tmp_path, None, FORMATS["gptq"][1])
    (foreign / "quantize_config.json").write_text(json.dumps(FORMATS["gptq"][0]))
    (foreign / "model.safetensors").rename(foreign / "gptq_model-4bit-32g.safetensors")
    repo = tmp_path / "cache/models--someone--old"
    for folder in ("refs", "snapshots"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs/branch").write_text("a" * 40)
    foreign.rename(repo / "snapshots" / ("a" * 40))
    model = load("someone/old", cache_dir=tmp_path / "cache", revision="branch", local_files_only=True)
    assert_matches(model, twin, 14)


def test_old_autoawq_folder(checkpoint, tmp_path):
    foreign, twin = write_model(checkpoint(), tmp_path, None, FORMATS["awq"][1])
    with pytest.raises(ValueError, match=r"no quantize_config\.json"):
        load(foreign)
    (foreign / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 64, "version": "GEMM"}))
    assert_matches(load(foreign), twin, 14)


def test_one_of_two_weight_files_is_named_in_autoawqs_own_settings(checkpoint, tmp_path):
    foreign, twin = write_model(checkpoint(), tmp_path, None, FORMATS["awq"][1])
    (foreign / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 64, "version": "GEMM"}))
    shutil.copy((foreign / "model.safetensors").rename(foreign / "a.safetensors"), foreign / "b.safetensors")
    with pytest.raises(ValueError, match="Name one in") as error:
        load(foreign)
    file, choice = re.search(r"Name one in (\S+), as in (.*)\.", str(error.value)).groups()
    (foreign / file).write_text(json.dumps(json.loads((foreign / file).read_text()) | json.loads(choice)))
    assert_matches(load(foreign), twin, 14)
