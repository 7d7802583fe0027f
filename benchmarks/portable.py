"""Exports a portable model, and compares it with what stock transformers makes of the export.

    python benchmarks/portable.py wiki.test.raw

Needs the compressed-tensors package.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dynquant_hf import DynQuantConfig, export, report

STOCK = Path(__file__).parents[1] / "tests/interop/stock.py"


def kl(reference: torch.Tensor, other: torch.Tensor) -> float:
    """The mean over all positions, a window at a time."""
    pairs = ((p.log_softmax(-1), q.log_softmax(-1)) for p, q in zip(reference, other, strict=True))
    return sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / len(reference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target-bits", type=float, default=4.31)
    args = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(encoding="utf-8")[:400_000]).input_ids
    ids = torch.tensor([tokens[start : start + 384] for start in range(0, 80_000, 10_000)])
    options = {"dtype": torch.float32, "device_map": "cpu"}
    config = DynQuantConfig(target_bits=args.target_bits, portable=True)
    model = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=config, **options)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        export(model, folder)
        torch.save(ids, f"{folder}/ids.pt")
        subprocess.run([sys.executable, STOCK, folder], check=True)
        stock, ours = torch.load(f"{folder}/logits.pt"), model(ids).logits
        original = AutoModelForCausalLM.from_pretrained(args.model, **options)(ids).logits
    print("| Bits | KL(original ‖ ours) | KL(original ‖ export) | KL(ours ‖ export) |\n|--:|--:|--:|--:|")
    scores = kl(original, ours), kl(original, stock), kl(ours, stock)
    print(f"| {report(model).bits_per_weight:.2f} | {scores[0]:.3f} | {scores[1]:.3f} | {scores[2]:.4f} |")


if __name__ == "__main__":
    main()
