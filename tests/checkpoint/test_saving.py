"""A failed save leaves the folder as it was, and a finished one leaves no earlier weights to be loaded."""

import errno
import os
import shutil
from types import SimpleNamespace

import peft.peft_model
import pytest
import torch
from peft import PeftModel
from safetensors import SafetensorError
from transformers import modeling_utils

from dynquant_hf import merge_lora
from dynquant_hf.checkpoint.staging import staged, updating
from dynquant_hf.nn.surgery import packed_modules
from tests.interrupts import calls_made
from tests.lora.adapters import adapt, packed
from tests.models import load, logits, reload

SHARDS = {"max_shard_size": "150KB"}


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write(folder, text, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize("writer", [updating, staged])
def test_an_interrupt_at_any_moment_leaves_the_old_files_or_the_new(tmp_path, writer):
    def attempt(name, stop):
        write(folder := tmp_path / name, "old", "config.json", "model.safetensors", "a/adapter_model.bin")

        def save():
            with writer(folder) as draft:
                write(draft, "new", "config.json", "model-00001-of-00001.safetensors", "a/adapter_model.safetensors")

        finished = calls_made(save, stop, lambda frame: frame.f_code.co_name in ("replace", "write_text", "iterdir"))
        return finished, {name: text for name, text in contents(folder).items() if text and name[0] != "."}

    total, new = attempt("whole", None)
    outcomes = [attempt(str(stop), stop)[1] for stop in range(1, total + 1)]
    assert set(new.values()) == {b"new"} and set(outcomes[0].values()) == {b"old"}
    assert all(each in (outcomes[0], new) and len(each) == 3 for each in outcomes)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), SafetensorError("No space left")], ids=repr)
@pytest.mark.parametrize("kind", ["model", "adapter", "added adapter"])
def test_a_full_disk_is_named_and_changes_nothing(checkpoint, tmp_path, monkeypatch, kind, error):
    def make(bits):
        model = packed(checkpoint(), bits=bits)
        if kind == "added adapter":
            model.add_adapter(peft.LoraConfig(r=bits))
        return adapt(model, peft.LoraConfig(r=bits)) if kind == "adapter" else model

    def fail(tensors, file, **options):
        with open(file, "wb") as half:
            half.write(b"half")
        raise type(error)(*error.args)

    make(4).save_pretrained(tmp_path, **SHARDS)
    before = contents(tmp_path)
    for module in (modeling_utils, peft.peft_model):
        monkeypatch.setattr(module, "safe_save_file", fail)
    with pytest.raises(OSError, match="No space left") as failure:
        make(3).save_pretrained(tmp_path)
    assert str(tmp_path) in str(failure.value)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("variant", [None, "q4.1"])
@pytest.mark.parametrize(("first", "second"), [({}, SHARDS), (SHARDS, {}), ({"max_shard_size": "100KB"}, SHARDS)])
def test_no_earlier_weights_stay(checkpoint, tmp_path, first, second, variant):
    model, folder = packed(checkpoint(), bits=3), tmp_path / "used"
    packed(checkpoint(), bits=4).save_pretrained(folder, variant=variant, **first)
    write(folder, "stale", ".".join(filter(None, ["pytorch_model", variant, "bin"])), ".dynquant-partial-99999999-x/a")
    for each in (folder, tmp_path / "fresh"):
        write(each, "kept", "tokenizer.json", "training_args.bin", "model.onnx", "logs/model.safetensors")
        model.save_pretrained(each, variant=variant, **second)
    assert contents(folder) == contents(tmp_path / "fresh")
    assert (folder / "training_args.bin").read_text() == (folder / "logs/model.safetensors").read_text() == "kept"
    assert torch.equal(logits(load(folder, options={"backend": "reference"}, variant=variant)), logits(model))


def test_another_variant_stays_and_its_lost_config_is_reported(checkpoint, tmp_path):
    packed(checkpoint(), bits=4).save_pretrained(tmp_path, variant="a", **SHARDS)
    before = contents(tmp_path).keys()
    with pytest.warns(UserWarning, match="another variant"):
        packed(checkpoint(), bits=3).save_pretrained(tmp_path)
    assert contents(tmp_path).keys() == before | {"model.safetensors"}


def test_variants_in_folders_of_their_own_both_load(checkpoint, tmp_path):
    models = {"a": packed(checkpoint(), bits=4), "b": packed(checkpoint(), bits=3)}
    for variant, model in models.items():
        model.save_pretrained(tmp_path / variant, variant=variant)
    for variant, model in models.items():
        torch.testing.assert_close(
            reload(tmp_path / variant, variant=variant).state_dict(), model.state_dict(), rtol=0, atol=0
        )


def test_an_adapter_replaces_one_of_the_other_file_format_and_keeps_the_card(checkpoint, tmp_path):
    write(tmp_path, "My own words.", "README.md")
    adapt(packed(checkpoint())).save_pretrained(tmp_path)
    model = adapt(packed(checkpoint()), size=0.1)
    model.save_pretrained(tmp_path, safe_serialization=False)
    assert torch.equal(logits(PeftModel.from_pretrained(packed(checkpoint()), tmp_path)), logits(model))
    assert "My own words." in (tmp_path / "README.md").read_text()


def test_a_merged_model_is_not_saved_under_its_adapter(checkpoint, tmp_path):
    model = adapt(packed(checkpoint()))
    model.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match=r"would apply on top.*another folder"):
        merge_lora(model, calibration=None).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"would apply on top.*remove adapter_config\.json"):
        packed(checkpoint()).save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    torch.testing.assert_close(reload(tmp_path).state_dict(), packed(checkpoint()).state_dict(), rtol=0, atol=0)


def test_an_upload_sends_the_new_files_after_they_are_saved(checkpoint, tmp_path, monkeypatch):
    def create_commit(repo_id, operations, **options):
        sent = {each.path_in_repo for each in operations}
        assert repo_id == "name" and sent == set(os.listdir(tmp_path / "name")) - {"notes.txt"}
        raise ConnectionError("the upload failed")

    api = SimpleNamespace(create_repo=lambda name, **_: SimpleNamespace(repo_id=name), create_commit=create_commit)
    for module in ("transformers.modeling_utils", "transformers.utils.hub"):
        monkeypatch.setattr(f"{module}.hf_api", lambda: api)
    card = SimpleNamespace(save=lambda path: shutil.copy(__file__, path))
    monkeypatch.setattr(modeling_utils, "create_and_tag_model_card", lambda *args, **kwargs: card)
    write(tmp_path / "name", "private", "notes.txt")
    with pytest.raises(ConnectionError, match="the upload failed"):
        packed(checkpoint()).save_pretrained(tmp_path / "name", push_to_hub=True)
    assert packed_modules(reload(tmp_path / "name"))


@pytest.mark.filterwarnings("ignore:Packed layers whose weights are changed")
@pytest.mark.parametrize("changed", ["lm_head", "down_proj", ""], ids=["tied", "one kind", "all"])
def test_a_config_that_is_saved_after_its_model_describes_the_saved_weights(checkpoint, tmp_path, changed):
    model = packed(checkpoint(tie_word_embeddings=True), quantize_embeddings=True)
    with torch.no_grad():
        for name, layer in packed_modules(model).items():
            if name.endswith(changed):
                layer.weight.add_(0.01)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        before = contents(tmp_path)
        model.config.save_pretrained(tmp_path)
        assert contents(tmp_path) == before
