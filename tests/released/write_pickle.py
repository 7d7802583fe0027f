"""Pickles a tiny model, for later versions to read: `python -m tests.released.write_pickle FILE`.

The model has packed linear layers, embeddings and experts, and has run. Never rewrite an existing file.
0.1.0.pt was written with transformers 5.17.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.models import load, tiny_model
from tests.released.write import fingerprint

SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 32, "tie_word_embeddings": True}

if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # the model records the path that it was loaded from
        tiny_model("mixtral", **SIZES).save_pretrained("float")
        model = load("float", options={"quantize_embeddings": True})
        model.config.quantization_config._manifest.source["name"] = "float"
        save_file(fingerprint(model), target.with_suffix(".expected"))
        with torch.no_grad():
            model.generate(torch.tensor([[3]]), max_new_tokens=2)
        with target.open("xb") as file:
            torch.save(model, file)
