"""A second load skips the probe and gives the same bytes, and nothing about the cache can change a result."""

import errno
import mmap
import os
import shutil
import time
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import normalizers

from dynquant_hf import quantize, report
from dynquant_hf.checkpoint import identity
from dynquant_hf.plan import cache
from tests.calibrate.test_parts import saved
from tests.models import load, token_ids, word_tokenizer
from tests.plan.test_recipe import count_work, keep_feedback, packed_bytes

ONE_BLOCK = {"num_hidden_layers": 1, "max_position_embeddings": 8}
ALONE = {"calibration": None}


@pytest.fixture(autouse=True)
def plans(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("DYNQUANT_CACHE")
    return tmp_path / "cache/dynquant-hf/plans"


@pytest.fixture
def loading(monkeypatch):
    """`loading(path, options)` gives the packed bytes, and the costly steps that were taken."""
    work = count_work(monkeypatch)

    def run(path, options=None, cached=True, **kwargs):
        work.clear()
        with monkeypatch.context() as patch, warnings.catch_warnings():
            warnings.filterwarnings("error", ".*not rounded exactly")
            if not cached:
                patch.setenv("DYNQUANT_CACHE", "0")
            return packed_bytes(load(path, options=options, **kwargs)), set(work)

    return run


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A checkpoint that the test may change."""
    return shutil.copytree(checkpoint(**ONE_BLOCK), tmp_path / "model")


def entries(plans):
    return sorted(plans.glob("*.safetensors"))


def test_a_second_load_does_no_work_and_the_variable_turns_that_off(loading, folder, checkpoint, plans):
    first, work = loading(folder, cached=False)
    assert "measure" in work and not plans.exists()
    assert loading(folder) == (first, work)
    assert loading(folder) == loading(checkpoint(**ONE_BLOCK)) == (first, set())
    assert loading(folder, cached=False) == (first, work)


@pytest.mark.parametrize(
    ("options", "work"),
    [
        ({"target_bits": 5}, set()),
        ({"max_size": "345KB"}, set()),
        ({"bits": 4, "overrides": {"v_proj": 8}}, {"price"}),
        ({"target_bits": 2.6}, {"make_draft"}),  # so coarse a plan is run, to see how far off it is
    ],
)
def test_another_budget_needs_no_probe(loading, checkpoint, options, work):
    folder = checkpoint(**ONE_BLOCK, initializer_range=0.12 if "make_draft" in work else 0.05)
    loading(folder)
    wanted = loading(folder, options, cached=False)[0]
    assert loading(folder, options) == (wanted, work)
    assert loading(folder, options) == (wanted, set())


def test_another_budget_with_error_feedback(loading, checkpoint, tmp_path, monkeypatch):
    keep_feedback(monkeypatch)
    auto, _ = saved("bert", tmp_path / "bert")
    for path, options, given, work in (
        (tmp_path / "bert", {}, {"auto": auto}, {"make_draft"}),
        (checkpoint(num_hidden_layers=1), {"portable": True}, {}, {"make_draft", "measure"}),
    ):
        loading(path, options | {"target_bits": 5}, **given)
        wanted = loading(path, options, cached=False, **given)[0]
        assert loading(path, options, **given) == loading(path, options, **given) == (wanted, work)


@pytest.mark.parametrize("system", ["with change times", "without"])
def test_one_weight_edited_in_place_is_noticed(loading, folder, monkeypatch, plans, system):
    file = folder / "model.safetensors"
    monkeypatch.setattr(identity, "_TICK_NS", 0)
    if system == "without":
        monkeypatch.setattr(identity, "_STAMPING", ())
        monkeypatch.setattr(cache, "stamp", lambda file: "frozen")
    loading(folder, ALONE)
    assert bool(list(plans.glob("*.digest"))) == identity.has_reliable_stamp(file)
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(-40000, os.SEEK_END)
        stream.write(torch.tensor(0.5).numpy().tobytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert loading(folder, ALONE) == loading(folder, ALONE, cached=False)


def test_a_weight_edited_through_a_map_that_stays_open_is_noticed(loading, folder, monkeypatch):
    monkeypatch.setattr(identity, "_TICK_NS", 0)
    with (folder / "model.safetensors").open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as mapped:
        mapped[-40000:-39996] = torch.tensor(0.25).numpy().tobytes()
        loading(folder, ALONE)
        mapped[-40000:-39996] = torch.tensor(0.5).numpy().tobytes()
        assert loading(folder, ALONE) == loading(folder, ALONE, cached=False)


@pytest.mark.parametrize(("options", "order"), [({}, ["draft", "digest"]), (ALONE, ["digest"])])
def test_a_first_load_takes_its_digest_once_and_after_the_draft(loading, folder, monkeypatch, options, order):
    done, make_draft = [], quantize.make_draft
    monkeypatch.setattr(quantize, "make_draft", lambda *args: (make_draft(*args), done.append("draft"))[0])
    monkeypatch.setattr(cache, "content_digest", lambda file: done.append("digest") or "")
    loading(folder, options)
    assert done == order


def test_a_link_that_is_turned_during_a_load_does_not_mix_up_two_models(loading, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_TICK_NS", 0)
    other = shutil.copytree(folder, tmp_path / "other")
    with (other / "model.safetensors").open("r+b") as stream:
        stream.seek(-40000, os.SEEK_END)
        stream.write(torch.tensor(0.5).numpy().tobytes())
    (latest := tmp_path / "latest").symlink_to(folder)

    def turned(file):
        latest.unlink()
        latest.symlink_to(other)
        return identity.content_digest(file)

    with monkeypatch.context() as patch:
        patch.setattr(cache, "content_digest", turned)
        loading(latest, ALONE)
    loading(other, ALONE)
    assert loading(folder, ALONE) == loading(folder, ALONE, cached=False)


def test_the_digest_covers_every_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_CHUNK", 8)
    monkeypatch.setattr(identity, "_BUFFER", 4)
    digests = set()
    for place in range(22):
        (tmp_path / "file").write_bytes(bytes(index == place for index in range(21)))
        digests.add(identity.content_digest(tmp_path / "file"))
    assert len(digests) == 22 and not identity.has_reliable_stamp(tmp_path / "file")  # it is too new


def test_what_changes_the_probe_is_in_the_key(loading, folder, monkeypatch):
    loading(folder)
    for changed in ({"rms_norm_eps": 0.1}, {"dtype": torch.bfloat16}, {"options": {"quantize_embeddings": True}}):
        assert "measure" in loading(folder, **changed)[1]
    monkeypatch.setattr(cache, "_CODE", "another commit")
    assert "measure" in loading(folder)[1]


def test_the_users_data_and_tokenizer_are_in_the_key_and_not_in_the_cache(loading, folder, plans):
    texts = [" ".join(f"w{token}" for token in ids) for ids in token_ids(20, 8).tolist()]
    (tokenizer := word_tokenizer()).save_pretrained(folder)
    first, _ = loading(folder, {"calibration": texts})
    assert loading(folder, {"calibration": iter(texts)}) == (first, set())
    (entry,) = entries(plans)
    stored = entry.read_bytes()
    assert texts[0][:12].encode() not in stored and b'"text"' not in stored and bytes(folder.parent) not in stored
    assert "measure" in loading(folder, {"calibration": texts[1:]})[1]
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("w1", "w2")
    tokenizer.save_pretrained(folder)
    assert "measure" in loading(folder, {"calibration": texts})[1]


def test_a_damaged_or_foreign_entry_is_replaced(loading, folder, checkpoint, plans):
    loading(checkpoint(), ALONE)
    (entry,) = entries(plans)
    foreign = entry.read_bytes()
    entry.unlink()
    first = loading(folder, ALONE)
    (entry,) = entries(plans)
    sound = entry.read_bytes()
    for damaged in (b"", sound[:-9], sound[:-9] + bytes(9), foreign):
        entry.write_bytes(damaged)
        assert loading(folder, ALONE) == first
        assert loading(folder, ALONE) == (first[0], set())


def test_a_cache_that_cannot_be_written_costs_only_time(loading, folder, plans, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    first = loading(folder, ALONE)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        patch.setattr(os, "utime", full)
        assert loading(folder, ALONE) == (first[0], set())
        assert loading(folder, ALONE | {"bits": 4}) == loading(folder, ALONE | {"bits": 4}, cached=False)
    assert len(entries(plans)) == 1 and not list(plans.glob(".*"))
    shutil.rmtree(plans)
    plans.write_text("not a folder")
    assert loading(folder, ALONE) == first


def test_what_was_used_least_recently_goes(loading, folder, plans, monkeypatch):
    loading(folder, ALONE)
    (first,) = entries(plans)
    monkeypatch.setattr(cache, "MAX_BYTES", 2.5 * first.stat().st_size)
    loading(folder, ALONE | {"target_bits": 5})
    (abandoned := plans / f".{first.name}.partial-abc").mkdir()
    for age, path in enumerate([*set(entries(plans)) - {first}, first, abandoned], 1):
        os.utime(path, (time.time() - 5000 * age,) * 2)
    loading(folder, ALONE)
    loading(folder, ALONE | {"target_bits": 6})
    assert len(entries(plans)) == 2 and first.exists() and not abandoned.exists()


def test_warnings_appear_again(loading, checkpoint, folder, monkeypatch):
    def said(path, options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            flagged = [each.name for each in report(load(path, options=options)).layers if each.flagged]
        return [str(each.message) for each in caught if each.category is UserWarning], flagged

    def check(path, options, words):
        first = said(path, options)
        assert any(words in message for message in first[0]) and said(path, options) == first

    check(checkpoint(**ONE_BLOCK, initializer_range=0.3), {"bits": 2}, "KL divergence")
    check(folder, {"calibration": token_ids(2, 8)}, "only 16 tokens")
    check(folder, ALONE | {"effort": "best"}, "does not apply")
    monkeypatch.setattr(transformers.LlamaModel, "forward", lambda self, input_ids, boxes: None)
    check(folder, {}, "cannot be probed")
