"""Compares a GGUF export with llama.cpp's own Q4_K_M, made without an importance matrix.

    python benchmarks/gguf_export.py wiki.test.raw --model HuggingFaceTB/SmolLM2-360M-Instruct

Both files run in llama.cpp, and are scored against the float32 model in transformers. Needs the gguf extra.
"""

import argparse
import ctypes
import tempfile
import time
from collections import Counter
from pathlib import Path

import gguf
import llama_cpp
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dynquant_hf import DynQuantConfig, export
from dynquant_hf.calibrate.running import kl_divergence
from dynquant_hf.exporting.to_gguf import GgufExport
from dynquant_hf.exporting.wanted import Wanted
from dynquant_hf.interop.gguf.library import logits_of


def write_q4_k_m(model: torch.nn.Module, file: Path) -> None:
    """llama.cpp's quantizer, with its defaults, on the original weights in bfloat16."""
    wanted, floats = Wanted(model), file.with_name("float.gguf")
    wanted.find_original(None)
    job = GgufExport(wanted, None, None, None)
    job.write(floats, {entry.name: "BF16" for entry in job.matrices}, {})
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, torch.get_num_threads()
    if llama_cpp.llama_model_quantize(bytes(floats), bytes(file), ctypes.byref(options)):
        raise RuntimeError("llama.cpp could not quantize the float file.")
    floats.unlink()


def show(label: str, file: Path, ids: torch.Tensor, reference: list[torch.Tensor]) -> None:
    scores = torch.tensor([kl_divergence([a], [b]) for a, b in zip(reference, logits_of(file, ids), strict=True)])
    kinds = Counter(each.tensor_type.name for each in gguf.GGUFReader(file).tensors if each.tensor_type.name != "F32")
    listed = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    score = f"{scores.mean():.4f} ± {scores.std() / len(scores) ** 0.5:.4f}"
    print(f"| {label} | {file.stat().st_size:,} | {score} | {listed} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--sizes", nargs="+", choices=["default", "same"], default=["same", "default"])
    args = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(encoding="utf-8")[:400_000]).input_ids
    ids = torch.tensor([tokens[start : start + args.length] for start in range(0, 10_000 * args.windows, 10_000)])
    options = {"dtype": torch.float32, "device_map": "cpu"}
    with torch.no_grad():
        original = AutoModelForCausalLM.from_pretrained(args.model, **options)
        reference = [original(window[None]).logits[0] for window in ids]
        del original
    model = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=DynQuantConfig(), **options)
    print("| File | Bytes | KL | Types |\n|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_q4_k_m(model, theirs := Path(folder, "theirs.gguf"))
        show("llama.cpp Q4_K_M", theirs, ids, reference)
        for size in args.sizes:
            start, file = time.process_time(), Path(folder, f"{size}.gguf")
            export(model, file, max_size=theirs.stat().st_size if size == "same" else None)
            show(f"Ours, {size} size ({time.process_time() - start:.0f} CPU s)", file, ids, reference)


if __name__ == "__main__":
    main()
