import logging
import re
import sys
from types import SimpleNamespace

import pytest

from dynquant_hf import export, merge_lora
from dynquant_hf.calibrate import progress
from dynquant_hf.lora import merge
from tests.lora.adapters import adapt
from tests.models import load

SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 8}


def steps(text):
    return re.findall(r"^dynquant-hf: step (\d of \d): (.*)$", text, re.MULTILINE)


def test_a_log_file_gets_numbered_steps_and_signs_of_life(checkpoint, capfd, shown, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("DYNQUANT_CACHE")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    path = checkpoint(**SMALL)
    load(path)
    out, log = capfd.readouterr()
    titles = (progress.DRAFT, progress.MEASURE, progress.CHOOSE, progress.QUANTIZE)
    assert steps(log) == [(f"{number} of 4", title) for number, title in enumerate(titles, 1)] and not out
    assert "dynquant-hf: trying each width, 3 of 7 done\n" in log and "Trying" not in log
    load(path)
    assert steps(capfd.readouterr().err) == [("1 of 1", progress.REPEAT)]
    for options in ({"target_bits": 5}, {"calibration": None}):
        load(path, options=options)
        assert steps(capfd.readouterr().err) == [("1 of 2", progress.CHOOSE), ("2 of 2", progress.QUANTIZE)]


def test_a_repeat_that_needs_a_draft_opens_by_naming_the_plan(checkpoint, capfd, shown, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("DYNQUANT_CACHE")
    for _ in range(2):
        load(checkpoint(num_hidden_layers=1), options={"portable": True})
        said = steps(capfd.readouterr().err)
    assert said == [("1 of 2", progress.REDRAFT), ("2 of 2", progress.REPEAT)]


def test_many_short_bars_give_signs_of_life_too(capfd, shown, monkeypatch):
    now = [0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(progress, "_last_heard", -1000)
    progress.restart_clock()
    for _ in range(7):
        for _ in progress.track(range(2), "working"):
            now[0] += 5
    assert capfd.readouterr().err == "dynquant-hf: working, 2 of 2 done\n" * 2


@pytest.mark.parametrize("kept", [0.95, 0.3])
def test_a_notebook_shows_only_bad_news_in_red(checkpoint, capfd, caplog, monkeypatch, tmp_path, kept):
    model = adapt(load(checkpoint(**SMALL), options={"calibration": None, "bits": 8}))
    monkeypatch.setattr(progress, "_in_notebook", lambda: True)
    monkeypatch.setattr(merge, "share_kept", lambda *_: kept)
    exported = str(export(model, tmp_path / "out", bits=8))
    merged = str(merge_lora(model).merge_report)
    printed, logged = capfd.readouterr().out.splitlines(), caplog.messages
    assert (printed, logged) == (([exported, merged], []) if kept > 0.8 else ([exported], [merged]))


def test_a_merge_writes_plain_lines_to_a_log_file(checkpoint, capfd, shown, monkeypatch):
    model = adapt(load(checkpoint(**SMALL), options={"calibration": None}))
    capfd.readouterr()
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    merge_lora(model)
    log = capfd.readouterr().err
    assert "dynquant-hf: merging the layers, 1 of " in log and "\r" not in log


def test_a_terminal_gets_bars_too(checkpoint, capfd, shown, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    load(checkpoint(**SMALL), options={"calibration": None})
    text = capfd.readouterr().err
    assert "step 1 of 2" in text and "\rTrying each width" in text


def test_the_switch_of_transformers_leaves_only_the_logger(checkpoint, capfd, caplog):
    with caplog.at_level(logging.INFO, "dynquant_hf"):
        load(checkpoint(**SMALL), options={"calibration": None})
    assert f"step 1 of 2: {progress.CHOOSE}" in caplog.messages and "step" not in "".join(capfd.readouterr())
