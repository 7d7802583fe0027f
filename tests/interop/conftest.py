import pytest

from dynquant_hf.exporting.verdict import judge


@pytest.fixture
def judged(monkeypatch):
    """The texts that exports are judged on. The divergence of a short text can be ten times that of another."""
    batches = []

    def noting(wanted, text, *args):
        batches.extend(ids[None] for ids in text)
        return judge(wanted, text, *args)

    monkeypatch.setattr("dynquant_hf.exporting.run.judge", noting)
    return batches
