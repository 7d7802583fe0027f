"""Exports models as compressed-tensors, and scores what stock transformers makes of each export.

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
from dynquant_hf.calibrate.running import kl_divergence

STOCK = Path(__file__).parents[1] / "tests/interop/stock.py"
# For each row, the options of the load and those of the export.
CASES = {
    "portable": ({"target_bits": 4.31, "portable": True}, {}),
    "default": ({}, {}),
    "default, bits=4": ({}, {"bits": 4}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    args = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(encoding="utf-8")[:400_000]).input_ids
    ids = torch.tensor([tokens[start : start + 384] for start in range(0, 80_000, 10_000)])
    options = {"dtype": torch.float32, "device_map": "cpu"}
    with torch.no_grad():
        original = list(AutoModelForCausalLM.from_pretrained(args.model, **options)(ids).logits)
    print("| Case | Bits | KL of the model | Export's MB | KL of the export | Reported KL |\n|---|--:|--:|--:|--:|--:|")
    for name in args.cases:
        config = DynQuantConfig(**CASES[name][0])
        model = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=config, **options)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            found = export(model, folder, **CASES[name][1])
            torch.save(ids, f"{folder}/ids.pt")
            subprocess.run([sys.executable, STOCK, folder], check=True)
            outputs = model(ids).logits, torch.load(f"{folder}/logits.pt")
        ours, stock = (kl_divergence(original, list(each)) for each in outputs)
        reported = "exact" if found.exact else f"{found.kl:.3f}"
        bits, size = report(model).bits_per_weight, found.nbytes / 1e6
        print(f"| {name} | {bits:.2f} | {ours:.3f} | {size:.1f} | {stock:.3f} | {reported} |", flush=True)


if __name__ == "__main__":
    main()
