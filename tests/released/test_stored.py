"""What a released version stored opens, whole, in this one. The files come from `write.py`, and never change."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dynquant_hf import report
from dynquant_hf.calibrate.store import FILE_NAME, StoredStatistics
from dynquant_hf.format import ENCODINGS, FORMAT_VERSION, WIDTHS, trellis
from tests.models import load, reload
from tests.released.write import MODELS, fingerprint
from tests.weights import relative_error

HERE = Path(__file__).parent
CHECKPOINTS = sorted(path.parent for path in HERE.glob("v*/*/config.json"))
STATISTICS = sorted(path.parent for path in HERE.glob(f"v*/*/{FILE_NAME}"))


def label(folder):
    return folder.relative_to(HERE).as_posix()


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_the_files_cover_the_current_format():
    configs = list(map(stored_config, CHECKPOINTS))
    assert {config["format_version"] for config in configs} == set(range(1, FORMAT_VERSION + 1))
    layouts = [layout for config in configs for layout in config["modules"].values()]
    assert {layout["encoding"] for layout in layouts} == set(ENCODINGS)
    for is_trellis, widths in ((False, WIDTHS), (True, trellis.WIDTHS)):
        some = [layout for layout in layouts if (layout["encoding"] == trellis.NAME) == is_trellis]
        assert {layout["bits"] for layout in some} == set(widths)
        assert any(layout["experts"] > 1 for layout in some)
    for flag in ("has_col_scale", "has_perm"):
        assert {layout[flag] for layout in layouts} == {False, True}
    assert STATISTICS


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=label)
def test_a_checkpoint_gives_the_same_weights_and_logits(folder, tmp_path):
    model, info = reload(folder, output_loading_info=True)
    assert not any(info.values())
    expected, found = load_file(folder.with_suffix(".expected")), fingerprint(model)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert relative_error(found[name], values) < 1e-4, name
    model.save_pretrained(tmp_path)
    before, after = stored_config(folder), stored_config(tmp_path)
    assert after == before  # so the release that wrote it also reads what this one saves of it


@pytest.mark.parametrize("folder", STATISTICS, ids=label)
def test_statistics_still_calibrate(folder, checkpoint):
    costs = {name: layer.cost for name, layer in StoredStatistics.load(folder).layers.items()}
    torch.testing.assert_close(costs, load_file(folder.with_suffix(".expected")), rtol=1e-5, atol=0)
    family, changes, _ = MODELS["every_width"]
    model = load(checkpoint(family, **changes), options={"calibration": folder})
    assert report(model).bits_per_weight <= 4.25
