"""One rank of test_parallel.py."""

import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from dynquant_hf import DynQuantConfig
from tests.models import logits, reload, token_ids
from tests.weights import relative_error


def split(path, plan=None, **kwargs):
    config = DistributedConfig(tp_size=2, tp_plan=plan)
    return AutoModelForCausalLM.from_pretrained(path, distributed_config=config, **kwargs)


def input_gradient(model):
    embeddings = model.get_input_embeddings()(token_ids()).detach().requires_grad_()
    model(inputs_embeds=embeddings).logits.square().mean().backward()
    return embeddings.grad


folder = Path(sys.argv[1])
whole, model = reload(folder / "packed"), split(folder / "packed")
layer = model.model.layers[0].mlp.down_proj
assert layer.codes.to_local().numel() * 2 == layer.codes.numel()
assert relative_error(logits(model), logits(whole)) < 0.01
assert relative_error(input_gradient(model), input_gradient(whole)) < 1e-4
model.save_pretrained(folder / "gathered")
torch.distributed.barrier()
assert relative_error(logits(reload(folder / "gathered")), logits(whole)) < 0.01

with pytest.raises(ValueError, match="Quantize it once"):
    split(folder / "float", quantization_config=DynQuantConfig())
with pytest.raises(ValueError, match=r"embed_tokens is a packed QuantEmbedding.*quantize_embeddings=False"):
    split(folder / "embeddings")
with pytest.raises(ValueError, match=r"down_proj: its 160 inputs do not divide.*device_map='auto' in place of"):
    split(folder / "odd")
with pytest.raises(ValueError, match=r"q_proj has the trellis encoding.*encoding='affine', or pass device_map"):
    split(folder / "trellis")
with pytest.raises(ValueError, match=r"only colwise or rowwise.*change tp_plan"):
    split(folder / "packed", {"model.layers.*.mlp.up_proj": "packed_colwise"})
changed = split(folder / "packed", {"model.layers.*.mlp.up_proj": "colwise"})
assert relative_error(logits(changed), logits(whole)) < 0.01
for name in ("embeddings", "odd", "trellis"):
    assert logits(reload(folder / name, device_map="auto")).isfinite().all()
with pytest.raises(ValueError, match="'experts' in modules_to_not_convert"):
    split(folder / "experts")
assert relative_error(logits(split(folder / "float experts")), logits(reload(folder / "float experts"))) < 0.05
torch.distributed.destroy_process_group()
