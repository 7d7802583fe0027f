"""A fine-tune on the default config reaches stock transformers and llama.cpp."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.real_model
def test_both_exports_keep_the_gain_of_a_trl_fine_tune(tmp_path):
    """`scripts/check_dist.py --ship` runs the same script in a fresh install."""
    for module in ("trl", "compressed_tensors", "gguf", "llama_cpp"):
        pytest.importorskip(module)
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, ROOT / "scripts/check_shipping.py", tmp_path / "work"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    kept = json.loads(result.stdout)["kept"]
    assert len(kept) == 6 and min(kept.values()) >= 0.85
