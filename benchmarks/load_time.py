"""Time and peak memory of quantizing on load, beside bitsandbytes NF4. Each load has a fresh process.

    python benchmarks/load_time.py
    python benchmarks/load_time.py --device cuda --random-llama 32 --only none default best

On a CPU, memory is the growth of anonymous resident memory, which leaves out the mapped checkpoint (Linux only).
On a GPU it is torch's peak allocation. `--random-llama` writes Llama-3-8B's shape with that many blocks to a
temporary folder: 16 GB for 32.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from random_llama import random_llama
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, BitsAndBytesConfig
from transformers.utils.logging import disable_progress_bar

from dynquant_hf import DynQuantConfig

LABELS = {"NF4": "bitsandbytes NF4", "none": "calibration=None", "default": "default", "best": 'effort="best"'}
OPTIONS = {"none": {"calibration": None}, "default": {}, "best": {"effort": "best"}}


def private_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, method: str, device: str) -> tuple[float, float, int, int]:
    """Seconds, CPU seconds, peak bytes and the model's bytes. Imports and the GPU's start are not counted."""
    disable_progress_bar()
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.from_pretrained(name))]
    if method == "NF4":
        import_module("bitsandbytes")
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    else:
        config = DynQuantConfig(**OPTIONS[method])
    torch.zeros(1, device=device)
    done, readings = threading.Event(), [private_bytes()]

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start, cpu_start = time.perf_counter(), time.process_time()
    model = model_class.from_pretrained(name, quantization_config=config, device_map=device)
    if device == "cuda":
        torch.cuda.synchronize()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    done.set()
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else max(readings) - readings[0]
    return seconds, cpu_seconds, peak, model.get_memory_footprint()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--random-llama", type=int, metavar="BLOCKS", help="instead of --model")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", choices=LABELS, default=["NF4", "none", "default"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.random_llama:
            random_llama("bf16", args.device, num_hidden_layers=args.random_llama).save_pretrained(folder)
            torch.cuda.empty_cache()
        print("| Method | Seconds | CPU seconds | Peak MB | Model MB | Peak / model |\n|---|--:|--:|--:|--:|--:|")
        for method in args.only:
            if method == "NF4" and not find_spec("bitsandbytes"):
                print(f"| {LABELS[method]} | not installed |")
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                load = fresh.submit(measure, folder if args.random_llama else args.model, method, args.device)
                seconds, cpu_seconds, peak, size = load.result()
            memory = f"{peak / 1e6:.0f} | {size / 1e6:.0f} | {peak / size:.2f}"
            print(f"| {LABELS[method]} | {seconds:.1f} | {cpu_seconds:.1f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
