import re
from pathlib import Path

import pytest
import torch

from dynquant_hf import report
from tests.models import logits, reload

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.real_model)])
def test_the_readmes_python_runs(checkpoint, tmp_path, monkeypatch, capsys, real):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL))
    assert MODEL in code
    monkeypatch.chdir(tmp_path)
    exec(code if real else code.replace(MODEL, str(checkpoint())), {})
    assert "down_proj" in capsys.readouterr().out
    merged = reload("merged")
    assert report(merged).bits_per_weight <= 4.25
    assert torch.isfinite(logits(merged)).all()


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
