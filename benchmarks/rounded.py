"""Rounds a model with other libraries, quantizes each result with the default config, and scores both steps.

    python -m benchmarks.rounded wiki.test.raw

Needs the bitsandbytes and compressed-tensors packages.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from benchmarks.portable import kl
from dynquant_hf import DynQuantConfig
from tests.checkpoint.libraries import compress
from tests.interop.writers import edit_config

load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.bfloat16, device_map="cpu")


def unchanged(name: str, folder: Path) -> None:
    load(name).save_pretrained(folder)


def fine_grained(name: str, folder: Path) -> None:
    """transformers' quantizer demands a GPU, but its operation does not. That skips a layer which no block divides."""
    unchanged(name, folder)
    config, tensors = FineGrainedFP8Config(weight_block_size=(64, 64)), load_file(folder / "model.safetensors")
    layers = {key: tensor for key, tensor in tensors.items() if key.endswith("_proj.weight")}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(layers)
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, quantization_config=config.to_dict())


def compressed(name: str, folder: Path, preset: str) -> None:
    model = load(name)
    config = compress(model, preset)
    model.save_pretrained(folder)
    edit_config(folder, quantization_config=config | {"quant_method": "compressed-tensors"})


def bitsandbytes(name: str, folder: Path, **options: object) -> None:
    load(name, quantization_config=BitsAndBytesConfig(**options)).save_pretrained(folder)


SOURCES: dict[str, Callable[[str, Path], None]] = {
    "bfloat16": unchanged,
    "FP8 by block, transformers": fine_grained,
    "FP8 by block, compressed-tensors": partial(compressed, preset="FP8_BLOCK"),
    "INT8, bitsandbytes": partial(bitsandbytes, load_in_8bit=True),
    "NF4, bitsandbytes": partial(
        bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "MXFP4, compressed-tensors": partial(compressed, preset="MXFP4A16"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="", help="part of the name of the sources to run")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text(encoding="utf-8")[:400_000]).input_ids
    ids = torch.tensor([tokens[start : start + 384] for start in range(0, 80_000, 10_000)])

    def predict(path: str | Path, **options: object) -> torch.Tensor:
        model = load(path, dtype=torch.float32, **options)
        with torch.no_grad():
            return model(ids).logits

    original = predict(args.model)
    print("| Source | KL(original ‖ 8 bits) | KL(original ‖ default) |\n|---|--:|--:|")
    for title in (each for each in SOURCES if args.only in each):
        with tempfile.TemporaryDirectory() as folder:
            SOURCES[title](args.model, Path(folder))
            tokenizer.save_pretrained(folder)
            configs = DynQuantConfig(bits=8, calibration=None), DynQuantConfig()
            scores = [kl(original, predict(folder, quantization_config=config)) for config in configs]
        print(f"| {title} | {scores[0]:.3f} | {scores[1]:.3f} |", flush=True)


if __name__ == "__main__":
    main()
