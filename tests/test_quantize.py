import contextlib
import random
import re

import pytest
import torch
import transformers

from dynquant_hf import report
from dynquant_hf.nn.surgery import packed_modules
from tests.models import load

ALONE = {"calibration": None}


def bits_per_weight(model):
    layers = packed_modules(model).values()
    stored = sum(tensor.nbytes for layer in layers for tensor in layer.packed.tensors().values())
    return 8 * stored / sum(layer.layout.numel for layer in layers)


def schemes(model, *leaves):
    layers = packed_modules(model).items()
    return {(layer.bits, layer.group_size) for name, layer in layers if name.endswith(leaves)}


@pytest.mark.parametrize(
    ("family", "bits", "options"),
    [
        ("llama", 4.25, {}),
        ("gpt2", 3.1, {}),
        ("mixtral", 5.3, {}),
        ("llama", 4.31, ALONE | {"portable": True}),
        ("llama", 4.4, ALONE | {"overrides": {"mlp": 4}}),
        *((family, bits, ALONE) for family in ("llama", "gpt2", "mixtral") for bits in (2.6, 4.25, 7.0)),
    ],
)
def test_the_budget_is_a_ceiling_and_is_used(checkpoint, family, bits, options):
    assert bits - 0.02 <= bits_per_weight(load(checkpoint(family), options={"target_bits": bits} | options)) <= bits


def test_an_impossible_budget_names_one_that_works(checkpoint):
    with pytest.raises(ValueError, match="smallest possible") as error:
        load(checkpoint(), options={"target_bits": 2})
    least = float(re.findall(r"target_bits=(\d+\.\d+)", str(error.value))[-1])
    assert least - 0.001 < bits_per_weight(load(checkpoint(), options=ALONE | {"target_bits": least})) <= least


def test_an_impossible_size_names_sizes_that_work(checkpoint):
    with pytest.raises(ValueError, match="quantize_embeddings=True may allow less") as error:
        load(checkpoint(), options={"max_size": 1000})
    least, rounded = re.search(r"max_size=(\d+) \((.*?)\)", str(error.value)).groups()
    assert report(load(checkpoint(), options=ALONE | {"max_size": int(least)})).nbytes == int(least)
    assert report(load(checkpoint(), options=ALONE | {"max_size": rounded})).nbytes >= int(least)
    less = {"max_size": int(least) - 1, "quantize_embeddings": True}
    assert report(load(checkpoint(), options=ALONE | less)).nbytes < int(least)


def test_an_override_that_reaches_nothing_says_why(checkpoint):
    path, skip = checkpoint(tie_word_embeddings=True), {"modules_to_not_convert": ["v_proj"]}
    with pytest.raises(ValueError, match=r"0\.self_attn\.v_proj\.weight \(named in modules_to_not_convert\)\. Remove"):
        load(path, options=skip | {"overrides": {"v_proj": 8}})
    with pytest.raises(ValueError, match="need quantize_embeddings=True") as error:
        load(path, options={"overrides": {"lm_head": 8}})
    name = re.search("such as '(.*?)'", str(error.value))[1]
    options = {"bits": 4, "overrides": {"lm_head": 8, name: 6}, "quantize_embeddings": True}
    model = load(path, options=ALONE | skip | options)
    assert (model.lm_head.bits, model.get_submodule(name).bits) == (8, 6)


def test_the_budget_is_met_around_overrides(checkpoint):
    model = load(checkpoint(), options=ALONE | {"overrides": {"v_proj": 8, "layers.1.*.v_proj": 2}})
    assert [block.self_attn.v_proj.bits for block in model.model.layers] == [8, 2]
    assert 4.23 <= bits_per_weight(model) <= 4.25


def test_the_probe_gives_bits_to_the_layers_that_matter(checkpoint, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint())
    model.model.layers[0].mlp.down_proj.weight.data *= 0.01
    model.save_pretrained(tmp_path)
    muted, loud = (block.mlp for block in load(tmp_path).model.layers)
    assert muted.up_proj.bits == muted.down_proj.bits == 2 < min(loud.up_proj.bits, loud.down_proj.bits)


def test_a_load_repeats_exactly_in_any_mode_and_leaves_random_state_alone(checkpoint):
    path, results = checkpoint(), []
    for seed, mode in enumerate([contextlib.nullcontext(), torch.no_grad(), torch.inference_mode()]):
        torch.manual_seed(seed)
        before = torch.get_rng_state(), random.getstate()
        with mode:
            results.append(load(path).state_dict())
        assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert all(torch.equal(other[key], value) for other in results[1:] for key, value in results[0].items())


def test_portable_layers_that_are_served_as_one_share_a_scheme(checkpoint):
    model = load(checkpoint(intermediate_size=200), options={"portable": True, "target_bits": 4.6})
    for block in model.model.layers:
        assert len(schemes(block, "q_proj", "k_proj", "v_proj")) == len(schemes(block, "gate_proj", "up_proj")) == 1
        assert block.mlp.down_proj.group_size == -1
    experts = load(checkpoint("mixtral"), options=ALONE | {"portable": True})
    assert len(schemes(experts, "gate_up_proj", "down_proj")) == 1


@pytest.mark.parametrize(("family", "leaf"), [("llama", "v_proj"), ("mixtral", "down_proj")])
def test_portable_names_the_layers_to_override_together(checkpoint, family, leaf):
    options = ALONE | {"portable": True, "bits": 4}
    with pytest.raises(ValueError, match=f"_proj and .*{leaf} at one width") as error:
        load(checkpoint(family), options=options | {"overrides": {leaf: 8}})
    leaves = re.search("all of (.*) alike", str(error.value))[1].split(", ")
    model = load(checkpoint(family), options=options | {"overrides": dict.fromkeys(leaves, 8)})
    assert {bits for bits, _ in schemes(model, *leaves)} == {8}


def test_portable_refuses_groups_that_could_not_be_served(checkpoint):
    with pytest.raises(ValueError, match=r"down_proj has 192.*Leave group_size unset"):
        load(checkpoint(), options={"portable": True, "group_size": 128})
    assert schemes(load(checkpoint(), options=ALONE | {"portable": True, "bits": 4}), "down_proj") <= {(4, 32), (4, 64)}
