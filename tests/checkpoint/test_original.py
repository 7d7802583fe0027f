"""Each packed layer is matched with the float weight that it was made from, wherever it now is."""

import copy
import json
import shutil

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file

from dynquant_hf import init_lora_from_residual, merge_lora
from dynquant_hf.checkpoint import source
from dynquant_hf.checkpoint.original import Original
from dynquant_hf.nn.surgery import packed_modules
from tests.lora.adapters import adapt, assert_near, lora, packed
from tests.models import load, logits, reload, tiny_model

SMALL = {"hidden_size": 64, "intermediate_size": 64}
PLAIN = {"calibration": None, "bits": 8}


def rearrange(model, order):
    blocks = [copy.deepcopy(model.model.layers[index]) for index in order]
    for index, block in enumerate(blocks):
        block.self_attn.layer_idx = index
    model.model.layers, model.config.num_hidden_layers = torch.nn.ModuleList(blocks), len(order)
    return model


def original_of(model, base=None):
    return Original(model, packed_modules(model), base)


@pytest.mark.parametrize("order", [(0, 2), (2, 1, 0), (0, 1, 1, 2)], ids=["pruned", "reversed", "repeated"])
def test_rearranged_blocks_merge_with_their_own_originals(checkpoint, tmp_path, order):
    path = checkpoint(num_hidden_layers=3, **SMALL)
    rearrange(packed(path, bits=8), order).save_pretrained(tmp_path)
    model = adapt(reload(tmp_path)).eval()
    expected = logits(model)
    merged = merge_lora(model, calibration=None)
    assert merged.merge_report.base == str(path)
    assert_near(logits(merged), expected, 0.03)
    wanted, model = logits(rearrange(reload(path), order)), rearrange(packed(path, bits=3), order)
    before = (logits(model) - wanted).norm()
    model = init_lora_from_residual(get_peft_model(model, lora(r=16)), calibration=None)
    assert (logits(model) - wanted).norm() < 0.9 * before


@pytest.mark.parametrize("bits", [2, 8])
def test_blocks_that_began_as_copies_are_told_apart(tmp_path, bits):
    original = tiny_model(**SMALL)
    for first, second in zip(*(block.parameters() for block in original.model.layers), strict=True):
        second.data = first.data + second.data * (0.4 if bits == 2 else 0.03)
    original.save_pretrained(tmp_path)
    model = rearrange(load(tmp_path, options=PLAIN | {"bits": bits}), [1])
    found, wanted = original_of(model), rearrange(original, [1])
    for name in packed_modules(model):
        assert torch.equal(found.read(name), wanted.get_submodule(name).weight)


def test_an_original_that_the_packed_model_was_saved_over_is_refused(tmp_path):
    tiny_model(**SMALL).save_pretrained(tmp_path)
    model = load(tmp_path, options=PLAIN)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"q_proj is quantized itself.*base=False"):
        original_of(model)


def test_layers_swapped_within_a_block_are_refused(checkpoint):
    model = packed(checkpoint(**SMALL), bits=8)
    mlp = model.model.layers[1].mlp
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj
    model = adapt(model)
    with pytest.raises(ValueError, match=r"1\.mlp\.gate_proj is not what the packed layer was made from.*base=False"):
        merge_lora(model, calibration=None)
    expected = logits(model.eval())
    assert_near(logits(merge_lora(model, base=False, calibration=None)), expected, 0.03)


@pytest.mark.parametrize("rows", [[1, 1], [2, 1]], ids=["overwritten", "swapped"])
def test_an_original_that_differs_in_two_rows_is_refused(checkpoint, tmp_path, rows):
    changed = tiny_model(**SMALL)
    weight = changed.model.layers[1].mlp.up_proj.weight.data
    weight[1:3] = weight[rows]
    changed.save_pretrained(tmp_path)
    model = packed(checkpoint(**SMALL))
    with pytest.raises(ValueError, match=r"1\.mlp\.up_proj has other values\. Name the right one with base="):
        original_of(model, tmp_path)
    assert original_of(model, checkpoint(**SMALL)).name == str(checkpoint(**SMALL))


def test_a_base_that_an_earlier_merge_rules_out_is_left_out(checkpoint):
    path = checkpoint(**SMALL)
    model = adapt(merge_lora(adapt(packed(path, bits=8)), calibration=None)).eval()
    expected = logits(model)
    with pytest.raises(ValueError, match="Leave base out"):
        merge_lora(model, base=path, calibration=None)
    with pytest.warns(UserWarning, match="rounded twice"):
        assert_near(logits(merge_lora(model, calibration=None)), expected, 0.03)


@pytest.mark.parametrize("is_named", [True, False], ids=["the right one", "base=False"])
def test_an_original_with_other_experts_gives_way_to_either_remedy(checkpoint, tmp_path, is_named):
    path = checkpoint("mixtral", num_hidden_layers=1)
    changed = reload(path)
    changed.model.layers[0].mlp.experts.down_proj.data.neg_()
    changed.save_pretrained(tmp_path)
    model = adapt(packed(path, bits=8), lora(target_modules=[], target_parameters=["experts.down_proj"])).eval()
    expected = logits(model)
    with pytest.raises(ValueError, match="Name the right one with base=, or pass base=False to work"):
        merge_lora(model, base=tmp_path, calibration=None)
    merged = merge_lora(model, base=is_named and path, calibration=None)
    assert merged.merge_report.base == (str(path) if is_named else None)
    assert_near(logits(merged), expected, 0.03)


def test_a_manifest_that_names_its_folder_finds_it_and_is_saved_without_the_name(checkpoint, tmp_path):
    """Version 0.1.0 wrote such manifests."""
    shutil.copytree(checkpoint(seed=2, **SMALL), tmp_path / "private")
    load(tmp_path / "private", options=PLAIN).save_pretrained(tmp_path / "old")
    config = json.loads((tmp_path / "old/config.json").read_text())
    checksums = config["quantization_config"]["source"]["checksums"]
    config["quantization_config"]["source"] = {"name": str(tmp_path / "private"), "checksums": checksums}
    (tmp_path / "old/config.json").write_text(json.dumps(config))
    reload(tmp_path / "old").save_pretrained(tmp_path / "new")
    assert "private" not in (tmp_path / "new/config.json").read_text()
    for folder in ("old", "new"):
        model = adapt(reload(tmp_path / folder))
        assert merge_lora(model, calibration=None).merge_report.base == str(tmp_path / "private")


def test_a_local_path_is_remembered_by_this_machine_and_not_published(checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint(**SMALL), tmp_path / "alice" / "secret")
    load(folder, options=PLAIN).save_pretrained(tmp_path / "out")
    for file in (tmp_path / "out").iterdir():
        assert b"alice" not in file.read_bytes() and b"secret" not in file.read_bytes()
    model = reload(tmp_path / "out")
    assert original_of(model).name == str(folder)
    monkeypatch.setattr(source, "user_cache", lambda: tmp_path / "another machine")
    assert original_of(model, folder).name == str(folder)
    with pytest.warns(UserWarning, match="only the machine that saved the model.*base="):
        assert merge_lora(adapt(model), calibration=None).merge_report.base is None


@pytest.mark.parametrize("stored_as", ["key_mapping", "variant", "bin", "named"])
def test_the_options_that_chose_the_weights_hold_after_saving_and_moving(checkpoint, tmp_path, stored_as):
    folder = shutil.copytree(checkpoint(seed=1, **SMALL), tmp_path / "float")  # its own weights are the wrong ones
    tensors, options = load_file(checkpoint(**SMALL) / "model.safetensors"), {}
    if stored_as == "key_mapping":
        options = {"key_mapping": {r"^net\.": "model."}}
        save_file({key.replace("model.", "net."): each for key, each in tensors.items()}, folder / "model.safetensors")
    elif stored_as == "variant":
        options = {"variant": "v1.5"}
        save_file(tensors, folder / "model.v1.5.safetensors")
    elif stored_as == "bin":
        options = {"use_safetensors": False}
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "chosen.safetensors")
        config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "chosen.safetensors"}
        (folder / "config.json").write_text(json.dumps(config))
    load(folder, options=PLAIN, **options).save_pretrained(tmp_path / "out")
    model, name = reload(tmp_path / "out"), "model.layers.1.mlp.up_proj"
    assert torch.equal(original_of(model).read(name), tensors[f"{name}.weight"])
    assert torch.equal(original_of(model, folder.rename(tmp_path / "moved")).read(name), tensors[f"{name}.weight"])
