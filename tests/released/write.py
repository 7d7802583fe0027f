"""Writes what this version stores, for later versions to read: `python -m tests.released.write FOLDER [NAME ...]`.

Run it into a new folder here whenever a format version changes, and name the samples that the change concerns. Never
rewrite an existing folder.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from dynquant_hf import track_statistics
from dynquant_hf.calibrate.store import StoredStatistics
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.plan.recipe import FILE_NAME, recipe_of
from tests.interop import writers
from tests.models import load, tiny_model, token_ids

SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96}
WIDTHS = {"q_proj": 2, "k_proj": 3, "v_proj": 8, "o_proj": 5, "gate_proj": 4, "up_proj": 6}
#: For each checkpoint: the family, changes to its config, and our options.
MODELS = {
    "every_width": (
        "llama",
        SIZES | {"tie_word_embeddings": True, "attention_bias": True},
        {"target_bits": 5.5, "overrides": WIDTHS, "quantize_embeddings": True},
    ),
    "experts": ("mixtral", SIZES | {"intermediate_size": 32}, {"bits": 4, "group_size": 32}),
    "conv1d": ("gpt2", {"num_hidden_layers": 1, "n_embd": 48}, {"bits": 3, "group_size": -1}),
    "act_order": ("llama", SIZES, {}),
    # Its down_proj has two whole transforms and one that overlaps, and v_proj stays affine.
    "trellis": (
        "llama",
        SIZES | {"hidden_size": 32, "intermediate_size": 552},
        {"encoding": "trellis", "bits": 4, "overrides": WIDTHS | {"gate_proj": 3, "up_proj": 2, "k_proj": 6}},
    ),
    "trellis_experts": (
        "mixtral",
        SIZES | {"hidden_size": 32, "intermediate_size": 48},
        {"encoding": "trellis", "bits": 4},
    ),
}
RECIPE = {"encoding": "trellis", "target_bits": 4.5, "calibration": None}


def fingerprint(model):
    """Each packed weight times a fixed vector, and a few logits. With gradients on, no activation is rounded."""
    found = {"logits": model(token_ids(1, 4) % model.config.vocab_size).logits.detach()}
    for name, module in packed_modules(model).items():
        weight = module.dequantize()
        found[name] = weight @ torch.arange(weight.shape[-1]).sin()
    return found


def write_checkpoint(name, folder, scratch):
    family, changes, options = MODELS[name]
    source = scratch / name
    tiny_model(family, **changes).save_pretrained(source)
    if name == "act_order":
        grid = writers.by_grid(writers.gptq, order=1)
        source = writers.write_model(source, scratch, writers.gptq_config(desc_act=True), grid)[0]
    model = load(source, options=options)
    model.save_pretrained(folder)
    save_file(fingerprint(model), folder.with_suffix(".expected"))
    config = json.loads((folder / "config.json").read_text())
    if config["quantization_config"]["source"]:
        config["quantization_config"]["source"]["name"] = "float"
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")


def write_statistics(folder, scratch):
    """They are of the float model behind "every_width"."""
    model = get_peft_model(load(scratch / "every_width"), LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.0)
    with track_statistics(model.train(), folder):
        model(token_ids(), labels=token_ids()).loss.backward()
        optimizer.step()
    costs = {name: layer.cost for name, layer in StoredStatistics.load(folder).layers.items()}
    save_file(costs, folder.with_suffix(".expected"))


def write_recipe(folder):
    """With no error feedback from inputs, whose sums would differ between processors."""
    model = load(Path(__file__).parent / "recipes/float", options=RECIPE)
    folder.mkdir()
    recipe_of(model).save(folder / FILE_NAME)
    save_file(fingerprint(model), folder.with_suffix(".expected"))


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        for each in sys.argv[2:] or [*MODELS, "statistics", "recipe"]:
            if each in MODELS:
                write_checkpoint(each, target / each, Path(temporary))
            elif each == "statistics":
                write_statistics(target / each, Path(temporary))
            else:
                write_recipe(target / each)
