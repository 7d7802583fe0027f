import os
from functools import cache

import hypothesis
import pytest
import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from dynquant_hf.checkpoint import source
from tests.models import tiny_model

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")

# No test, and no process that one starts, meets the plans in the user's cache.
os.environ["DYNQUANT_CACHE"] = "0"

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

transformers.utils.logging.disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def remembered_folders(tmp_path_factory):
    """Saving a model notes where its original is. Tests keep those notes out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "user_cache", lambda: folder)
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family, **config_changes)` is the folder of a tiny float model. Tests must not change it."""

    @cache
    def make(family="llama", **changes):
        path = tmp_path_factory.mktemp(family)
        tiny_model(family, **changes).save_pretrained(path)
        return path

    return make


@pytest.fixture
def no_other_library(monkeypatch):
    """transformers finds the library of no quantizer but ours."""

    def refuse(*args, **kwargs):
        raise ImportError("Install the quantizer's library.")

    for quantizer in AUTO_QUANTIZER_MAPPING.values():
        if quantizer.__module__.startswith("transformers"):
            monkeypatch.setattr(quantizer, "validate_environment", refuse)


@pytest.fixture
def shown():
    """Progress is on, as it is for users."""
    transformers.utils.logging.enable_progress_bar()
    yield
    transformers.utils.logging.disable_progress_bar()
