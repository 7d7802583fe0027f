"""Adapters that a released version saved still find their bases.

`python -m tests.released.test_adapter` writes the sample of a new format version. Never rewrite an existing one.
"""

import os
from pathlib import Path

import pytest

from dynquant_hf.lora.record import VERSION
from dynquant_hf.nn.surgery import packed_modules
from tests.lora.adapters import adapt, lora
from tests.models import load, reload

HERE = Path(__file__).parent


@pytest.mark.filterwarnings("error:::dynquant_hf")
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_an_adapter_gets_its_base_and_knows_another(version, monkeypatch):
    monkeypatch.chdir(HERE)  # it names its base by a relative path
    assert packed_modules(reload(f"adapters/v{version}"))
    with pytest.warns(UserWarning, match="not the packed base"):
        load(f"adapters/v{version}", options={"bits": 8, "calibration": None})


if __name__ == "__main__":
    os.chdir(HERE)
    adapt(load("recipes/float"), lora(r=1, target_modules=["q_proj"])).save_pretrained(f"adapters/v{VERSION}")
    Path(f"adapters/v{VERSION}/README.md").unlink()
