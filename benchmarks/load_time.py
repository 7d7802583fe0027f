"""Time and peak memory of quantizing on load, beside bitsandbytes NF4. Each load has a fresh process.

A first load starts with an empty cache of plans. The second load and the other budget find what it left there.

    python benchmarks/load_time.py
    python benchmarks/load_time.py --device cuda --random-llama 32 --only NF4 default second

On a CPU, memory is the growth of anonymous resident memory, which leaves out the mapped checkpoint (Linux only).
On a GPU it is torch's peak allocation. `--random-llama` writes Llama-3-8B's shape with that many blocks to a
temporary folder: 16 GB for 32. The last column divides the time at the load's numbered steps, starting with the set-up.
"""

import argparse
import logging
import multiprocessing
import os
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
from random_llama import random_llama
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, BitsAndBytesConfig
from transformers.utils.logging import disable_progress_bar

from dynquant_hf import DynQuantConfig
from dynquant_hf.checkpoint.identity import content_digest
from dynquant_hf.checkpoint.origin import Origin
from dynquant_hf.checkpoint.source import weight_files
from dynquant_hf.kernels import native

LABELS = {
    "NF4": "bitsandbytes NF4",
    "default": "first load",
    "second": "second load",
    "budget": "another budget",
    "none": "calibration=None",
    "best": 'effort="best"',
    "trellis": 'encoding="trellis"',
    "trellis-best": 'encoding="trellis", effort="best"',
}
OPTIONS = {
    "budget": {"target_bits": 4.5},
    "none": {"calibration": None},
    "best": {"effort": "best"},
    "trellis": {"encoding": "trellis"},
    "trellis-best": {"encoding": "trellis", "effort": "best"},
}
AFTER_THE_FIRST = ("second", "budget")


def private_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, method: str, device: str, cache: Path) -> tuple[float, float, int, int, list[float]]:
    """Seconds, CPU seconds, peak bytes, the model's bytes and each step's seconds.

    Imports and the GPU's start are not counted.
    """
    disable_progress_bar()
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.from_pretrained(name))]
    if method == "NF4":
        import_module("bitsandbytes")
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    else:
        config = DynQuantConfig(**OPTIONS.get(method, {}))
        native.load(f"_{device}")  # it may lie in the real cache
        native.user_cache = lambda: cache
        os.environ["DYNQUANT_CACHE"] = "1"
    torch.zeros(1, device=device)
    done, readings = threading.Event(), [private_bytes()]

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    logger, log = logging.getLogger("dynquant_hf"), BufferingHandler(10**6)
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    start, cpu_start = time.time(), time.process_time()
    model = model_class.from_pretrained(name, quantization_config=config, device_map=device)
    if device == "cuda":
        torch.cuda.synchronize()
    seconds, cpu_seconds = time.time() - start, time.process_time() - cpu_start
    done.set()
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else max(readings) - readings[0]
    marks = [start, *(each.created for each in log.buffer if each.getMessage().startswith("step ")), start + seconds]
    return seconds, cpu_seconds, peak, model.get_memory_footprint(), [end - begin for begin, end in pairwise(marks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--random-llama", type=int, metavar="BLOCKS", help="instead of --model")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", choices=LABELS, default=["NF4", "default", "second", "budget", "none"])
    args = parser.parse_args()
    if "default" not in args.only and set(args.only) & set(AFTER_THE_FIRST):
        parser.error("second and budget need default")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as caches:
        if args.random_llama:
            random_llama(args.device, num_hidden_layers=args.random_llama).save_pretrained(folder)
            torch.cuda.empty_cache()
        name, baseline = folder if args.random_llama else args.model, None
        for file in weight_files(name, {}, Origin(name)):  # or the first row would pay for the disk
            content_digest(file)
        print("| Method | Seconds | Times NF4 | CPU seconds | Peak MB | Model MB | Peak / model | Steps, seconds |")
        print("|---|--:|--:|--:|--:|--:|--:|---|")
        for method in (each for each in LABELS if each in args.only):
            if method == "NF4" and not find_spec("bitsandbytes"):
                print(f"| {LABELS[method]} | not installed |")
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                cache = Path(caches, "default" if method in AFTER_THE_FIRST else method)
                measured = fresh.submit(measure, name, method, args.device, cache).result()
            seconds, cpu_seconds, peak, size, steps = measured
            baseline = seconds if method == "NF4" else baseline
            ratio = f"{seconds / baseline:.2f}" if baseline else ""
            memory = f"{peak / 1e6:.0f} | {size / 1e6:.0f} | {peak / size:.2f}"
            parts = " + ".join(f"{each:.1f}" for each in steps)
            print(
                f"| {LABELS[method]} | {seconds:.1f} | {ratio} | {cpu_seconds:.1f} | {memory} | {parts} |", flush=True
            )


if __name__ == "__main__":
    main()
