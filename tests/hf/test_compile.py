import pytest
import torch
from transformers import CompileConfig

from tests.models import load, logits, token_ids
from tests.weights import relative_error


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_length_and_batch(checkpoint, family):
    model = load(checkpoint(family), options={"quantize_embeddings": True})
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, length in ((2, 5), (3, 9), (4, 30)):
        ids = token_ids(batch, length)
        assert relative_error(logits(compiled, ids), logits(model, ids)) < 1e-5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="generate compiles only on a GPU")
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_static_cache_compiles_when_asked(checkpoint, family):
    model = load(checkpoint(family), options={"quantize_embeddings": True}, device_map=0)
    ids, counters = token_ids(1, 5).cuda(), torch._dynamo.utils.counters
    expected = model.generate(ids, max_new_tokens=8, min_new_tokens=8, disable_compile=True)
    counters.clear()
    for _ in range(2):
        options = {"cache_implementation": "static", "compile_config": CompileConfig()}
        assert torch.equal(model.generate(ids, max_new_tokens=8, min_new_tokens=8, **options), expected)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
    assert not counters["inductor"]["cudagraph_skips"]
