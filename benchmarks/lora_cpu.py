"""LoRA on Banking77 on the CPU, over a float base, bitsandbytes' NF4 and ours: speed, memory, and loss after merging.

The model learns to name a message's intent. The loss is per token of that name, on messages of the test split.
Each base runs in a process of its own. Peak memory is the resident set on the longest batch, and needs glibc.

    python benchmarks/lora_cpu.py DATA                    # DATA holds banking77.train.csv and banking77.test.csv
    python benchmarks/lora_cpu.py DATA --time-only
    python benchmarks/lora_cpu.py DATA --tracking         # what recording statistics adds to a step
    python benchmarks/lora_cpu.py --residual wiki.test.raw
"""

import argparse
import copy
import csv
import ctypes
import gc
import multiprocessing
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from transformers.utils.logging import disable_progress_bar

from dynquant_hf import DynQuantConfig, evaluate, init_lora_from_residual, merge_lora, track_statistics
from dynquant_hf.calibrate.tracking import RECORDED_EVERY

BATCH, HELD_OUT_BATCHES, TIMED_STEPS = 8, 16, 6
RANK, LEARNING_RATE = 8, 2e-4
Batch = dict[str, Tensor]


def read_batches(path: Path, tokenizer: Any, count: int) -> list[Batch]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), count * BATCH)
    prompts = tokenizer([f"Message: {row['text']}\nIntent:" for row in rows]).input_ids
    answers = tokenizer([f" {row['category'].replace('_', ' ')}{tokenizer.eos_token}" for row in rows]).input_ids
    ids = [torch.tensor(prompt + answer) for prompt, answer in zip(prompts, answers, strict=True)]
    labels = [torch.tensor([-100] * len(prompt) + answer) for prompt, answer in zip(prompts, answers, strict=True)]
    pad = torch.nn.utils.rnn.pad_sequence  # on the right, where causal attention needs no mask
    return [
        {"input_ids": pad(ids[at : at + BATCH], True), "labels": pad(labels[at : at + BATCH], True, -100)}
        for at in range(0, len(rows), BATCH)
    ]


@torch.no_grad()
def held_out_loss(model: Any, batches: list[Batch]) -> float:
    counts = [int((batch["labels"] >= 0).sum()) for batch in batches]
    losses = [float(model.eval()(**batch, use_cache=False).loss) for batch in batches]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def peak_memory(model: Any, batch: Batch) -> float:
    """MiB resident during one pass forward and back, with malloc handing freed tensors back at once.

    Otherwise the heap's fragments, which vary from run to run, outweigh the differences between the bases.
    """
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    gc.collect()
    libc.mallopt(mmap_threshold, 2**16)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    model.train()(**batch, use_cache=False).loss.backward()
    model.zero_grad()
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    libc.mallopt(mmap_threshold, 2**25)  # the values that glibc settles at by itself
    libc.mallopt(trim_threshold, 2**26)
    return int(peak) / 1024


def train(model: Any, batches: list[Batch], warm_up: int = 1) -> float:
    """The median seconds of a step."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    seconds = []
    for batch in batches:
        start = time.perf_counter()
        model.train()(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[warm_up:])


def load(arguments: argparse.Namespace, config: Any = None) -> Any:
    disable_progress_bar()
    options = {} if config is None else {"quantization_config": config}
    return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype, device_map="cpu", **options)


def with_adapter(model: Any, rank: int) -> Any:
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))


def table_rows(kind: str, arguments: argparse.Namespace) -> list[str]:
    tokenizer, config = AutoTokenizer.from_pretrained(arguments.model), None
    if kind == "NF4":
        config = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=arguments.dtype
        )
    elif kind == "ours":
        config = DynQuantConfig()
    model = with_adapter(load(arguments, config), RANK)
    batches = read_batches(arguments.data / "banking77.train.csv", tokenizer, arguments.steps)
    peak = peak_memory(model, max(batches, key=lambda batch: batch["input_ids"].numel()))
    seconds = train(model, batches[:TIMED_STEPS] if arguments.time_only else batches)
    timing = f"| {kind} | {seconds * 1000:.0f} | {peak:.0f} |"
    if arguments.time_only:
        return [timing]
    held_out = read_batches(arguments.data / "banking77.test.csv", tokenizer, HELD_OUT_BATCHES)
    merges = {"merge_and_unload()": lambda each: each.merge_and_unload()}
    if kind == "ours":
        merges |= {"merge_lora": merge_lora, "merge_lora, base=False": lambda each: merge_lora(each, base=False)}
    # Merged first: running NF4 without gradients on a CPU changes its layout to one that cannot be merged.
    merged = {name: held_out_loss(merge(copy.deepcopy(model)), held_out) for name, merge in merges.items()}
    after = held_out_loss(model, held_out)
    with model.disable_adapter():
        before = held_out_loss(model, held_out)
    return [
        f"{timing} {before:.3f} | {after:.3f} | {name} | {loss:.3f} | {(before - loss) / (before - after):.1%} |"
        for name, loss in merged.items()
    ]


def compare_bases(arguments: argparse.Namespace) -> None:
    columns = ["base", "step ms", "peak MiB"]
    columns += [] if arguments.time_only else ["loss before", "loss after", "merge", "loss merged", "gain kept"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    for kind in arguments.bases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                print(*process.submit(table_rows, kind, arguments).result(), sep="\n", flush=True)
            except Exception as error:  # one base's failure must not hide the others
                print(f"| {kind} | failed: {error!r:.200} |", flush=True)


def compare_tracking(arguments: argparse.Namespace) -> None:
    """Recorded and plain steps alternate on one batch, because the difference over a whole run is below its noise."""
    model = with_adapter(load(arguments, DynQuantConfig()), RANK)
    batches = read_batches(arguments.data / "banking77.train.csv", AutoTokenizer.from_pretrained(arguments.model), 1)
    plain, recorded = [], []
    for _ in range(TIMED_STEPS):
        plain.append(train(model, batches, warm_up=0))
        with tempfile.TemporaryDirectory() as folder, track_statistics(model, folder):  # records its first step
            recorded.append(train(model, batches, warm_up=0))
    step, longer = statistics.median(plain), statistics.median(recorded)
    print(f"| step ms | recorded step ms | added, at one step in {RECORDED_EVERY} |\n|--:|--:|--:|")
    print(f"| {step * 1000:.0f} | {longer * 1000:.0f} | {(longer / step - 1) / RECORDED_EVERY:.1%} |")


def compare_starts(arguments: argparse.Namespace) -> None:
    reference, model = load(arguments), with_adapter(load(arguments, DynQuantConfig(target_bits=3.5)), 32)
    plain = evaluate(model, reference, arguments.residual).kl
    residual = evaluate(init_lora_from_residual(model), reference, arguments.residual).kl
    print("| bits | rank | KL, default start | KL, residual start | lower by |\n|--:|--:|--:|--:|--:|")
    print(f"| 3.5 | 32 | {plain:.3f} | {residual:.3f} | {1 - residual / plain:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("data", type=Path, nargs="?", help="the folder of Banking77")
    task.add_argument("--residual", metavar="TEXT", help="instead, score init_lora_from_residual on this text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--bases", nargs="+", default=["float", "NF4", "ours"], choices=["float", "NF4", "ours"])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--time-only", action="store_true", help=f"run {TIMED_STEPS} steps and measure no loss")
    parser.add_argument("--tracking", action="store_true", help="instead, time track_statistics")
    arguments = parser.parse_args()
    print(f"{arguments.model}, {arguments.dtype}, {torch.get_num_threads()} threads\n")
    (compare_starts if arguments.residual else compare_tracking if arguments.tracking else compare_bases)(arguments)


if __name__ == "__main__":
    main()
