import copy
import json
import re

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from dynquant_hf import DynQuantConfig, report
from tests.models import load, reload, token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_bit": 4}, "no option 'target_bit'. Did you mean 'target_bits'"),
        ({"load_in_4bit": True}, "no option 'load_in_4bit'. It belongs to bitsandbytes. Leave it out"),
        ({"llm_int8_skip_modules": ["head"]}, "Use modules_to_not_convert"),
        ({"colour": 1}, "The options are target_bits, "),
        ({"target_bits": 4, "bits": 4}, "one of target_bits, max_size and bits"),
        ({"target_bits": "4"}, "target_bits='4'"),
        ({"target_bits": float("nan")}, "target_bits=nan"),
        ({"bits": 7}, "bits=7"),
        ({"bits": True}, "bits=True"),
        ({"group_size": 48}, "group_size=48"),
        ({"max_size": "big"}, "max_size='big'"),
        ({"max_size": -1}, "max_size=-1"),
        ({"effort": "high"}, "effort='high'"),
        ({"quantize_embeddings": "no"}, "quantize_embeddings='no'"),
        ({"modules_to_not_convert": "lm_head"}, "modules_to_not_convert='lm_head'"),
        ({"overrides": {"q_proj": 16}}, r"overrides\['q_proj'\]=16"),
        ({"backend": "cuba"}, "backend='cuba'"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DynQuantConfig(**options)


@pytest.mark.parametrize("options", [{"bits": 4.5}, {"load_in_8bit": True}], ids=str)
def test_the_option_that_is_suggested_instead_is_accepted(options):
    with pytest.raises((TypeError, ValueError)) as error:
        DynQuantConfig(**options)
    name, value = re.search(r"(?:pass|Use) (\w+)=(\d(?:\.\d)?)", str(error.value)).groups()
    assert getattr(DynQuantConfig(**{name: json.loads(value)}), name) == options.get("bits", 8)


def test_the_compute_dtype_of_bitsandbytes_goes_to_from_pretrained(checkpoint):
    with pytest.raises(TypeError, match="pass that dtype to from_pretrained"):
        DynQuantConfig(bnb_4bit_compute_dtype=torch.bfloat16)
    model = load(checkpoint(), options={"calibration": None, "bits": 4}, dtype=torch.bfloat16)
    assert model(token_ids()).logits.dtype == torch.bfloat16


def test_both_sizes_that_the_error_shows_are_accepted():
    with pytest.raises(ValueError, match="is not a size") as error:
        DynQuantConfig(max_size="big")
    sizes = re.findall(r"'(\d.*?)'", str(error.value))
    assert [DynQuantConfig(max_size=size)._request().max_bytes for size in sizes] == [3_500_000_000, 800 * 2**20]


@pytest.mark.parametrize("option", [{"group_size": 64}, {"portable": True}, {"bits": 8}], ids=str)
def test_either_of_two_options_that_conflict_is_accepted_alone(option):
    with pytest.raises(ValueError, match="Leave out one of the two options"):
        DynQuantConfig(encoding="trellis", **option)
    for kept in (option, {"encoding": "trellis"}):
        assert kept.items() <= DynQuantConfig(**kept).to_dict().items()


def test_the_class_without_its_parentheses_is_named(checkpoint):
    with pytest.raises(TypeError, match=r"Add the parentheses: DynQuantConfig\(\)"):
        reload(checkpoint(), quantization_config=DynQuantConfig)


def test_an_attribute_misspelt_later_is_caught_on_load(checkpoint):
    config = DynQuantConfig()
    config.target_bit = 3
    with pytest.raises(TypeError, match="target_bit"):
        load(checkpoint()).from_pretrained(checkpoint(), quantization_config=config)


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("3.5GB", 3_500_000_000),
        ("800 MiB", 800 * 2**20),
        (1234, 1234),
        # accelerate's parser takes the first of these for gigabits, and refuses the others.
        ("3.5gb", 3_500_000_000),
        ("4G", 4 * 10**9),
        (".5TiB", 2**39),
        ("1234", 1234),
    ],
)
def test_sizes(size, count):
    assert DynQuantConfig(max_size=size)._request().max_bytes == count


def test_options_survive_json_and_copies():
    config = DynQuantConfig(bits=3, overrides={"v_proj": 6}, modules_to_not_convert=["o_proj"], calibration=None)
    assert DynQuantConfig.from_dict(json.loads(config.to_json_string())) == copy.deepcopy(config) == config
    assert config != DynQuantConfig()
    assert DynQuantConfig().target_bits == 4.25


def test_a_load_leaves_the_users_config_alone_and_saves_no_data(checkpoint, tmp_path):
    data = [[251, 252, 253, 254], *token_ids().tolist()]
    config = DynQuantConfig(calibration=data, backend="reference")
    before = dict(vars(config))
    model = type(load(checkpoint())).from_pretrained(checkpoint(), quantization_config=config, device_map="cpu")
    assert vars(config) == before
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert saved["calibration"] == "<user data>"
    assert "backend" not in saved
    assert model.model.layers[0].mlp.up_proj.backend == "reference"
    config = DynQuantConfig.from_dict(saved)
    with pytest.raises(ValueError, match="Set its calibration to that data again"):
        reload(checkpoint(), quantization_config=config)
    config.calibration = data
    assert reload(checkpoint(), quantization_config=config).is_quantized
    config.calibration = "auto"
    assert report(reload(checkpoint(), quantization_config=config)) == report(load(checkpoint()))


def test_a_printed_config_is_short_and_the_saved_one_whole(checkpoint, tmp_path):
    model = load(checkpoint(), options={"calibration": None, "overrides": {"v_proj": 6}})
    whole, plain = model.config.to_json_string(), AutoConfig.from_pretrained(checkpoint())
    layers = len(json.loads(whole)["quantization_config"]["modules"])
    print(model.config)
    model.save_pretrained(tmp_path)
    assert (tmp_path / "config.json").read_text() == whole
    for config in (model.config, AutoConfig.from_pretrained(tmp_path)):
        assert str(config).count("\n") < str(plain).count("\n") + 30
        assert f'"modules": "<{layers} not shown' in str(config)
        assert '"v_proj": 6' in str(config)
        assert max(len(line) for line in str(config).splitlines() if '"name"' not in line) < 100
        assert config.to_json_string() == whole
    assert str(plain) == f"LlamaConfig {plain.to_json_string()}"


def test_numpy_scalars_are_numbers():
    assert DynQuantConfig(bits=np.int64(3), group_size=np.int32(32)) == DynQuantConfig(bits=3, group_size=32)
    assert type(DynQuantConfig(target_bits=np.float32(3.5)).target_bits) is float
