import pytest

from dynquant_hf.calibrate.data import token_sequences
from tests.models import tiny_model, word_tokenizer


@pytest.fixture(scope="module")
def read():
    model, tokenizer = tiny_model(), word_tokenizer()
    return lambda data, tokens=99: sorted(ids.tolist() for ids in token_sequences(data, model, tokens, 8, tokenizer))
