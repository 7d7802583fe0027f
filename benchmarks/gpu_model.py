"""A random Llama-3-8B on the GPU: quantizing on load, then stock `generate`, eager and with a static cache.

Each model has its own process. They load one at a time, compile side by side, and are timed one at a time.
It writes a 16 GB checkpoint to a temporary folder.

    python benchmarks/gpu_model.py
"""

import argparse
import importlib.util
import multiprocessing
import statistics
import tempfile
import time
import traceback
from collections import Counter
from typing import Any

import torch
import transformers
from random_llama import random_llama
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from dynquant_hf import DynQuantConfig, report

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
MODELS = {
    "ours": lambda: DynQuantConfig(),
    "ours, embeddings packed": lambda: DynQuantConfig(quantize_embeddings=True),
    "bf16": lambda: None,
    "NF4": lambda: BitsAndBytesConfig(**NF4),
}
COLUMNS = [
    "GiB",
    "load s",
    "load peak / final",
    "eager tok/s",
    "batch 4",
    "batch 16",
    "prefill 2048 ms",
    "static tok/s",
    "static GPU ms/token",
]
STATIC = {"cache_implementation": "static"}


def seconds(function: Any, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def tokens_per_second(model: Any, batch: int, new: int, repeats: int, **options: Any) -> float:
    """Greedy, after a prompt of 32 tokens whose time is included."""
    ids = torch.randint(1000, (batch, 32), device="cuda")
    options |= {"max_new_tokens": new, "min_new_tokens": new, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    return batch * new / seconds(lambda: model.generate(ids, do_sample=False, **options), repeats)


def busy_ms_per_token(model: Any, new: int, tokens: int = 32) -> float:
    """The time in which some kernel runs, over the first `tokens` of a static cache for `new`."""

    def stop(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.full((1,), ids.shape[1] >= 32 + tokens, device=ids.device)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        tokens_per_second(model, 1, new, 1, stopping_criteria=[stop], **STATIC)
    kernels = [each for each in profile.profiler.kineto_results.events() if each.device_type().name == "CUDA"]
    busy = covered = 0
    for start, length in sorted((each.start_ns(), each.duration_ns()) for each in kernels):  # they can overlap
        busy, covered = busy + max(0, start + length - max(start, covered)), max(covered, start + length)
    return busy / 1e6 / tokens


@torch.no_grad()
def prefill_ms(model: Any, repeats: int) -> float:
    ids = torch.randint(1000, (1, 2048), device="cuda")
    return 1000 * seconds(lambda: model(ids, logits_to_keep=1), repeats)


def run(name: str, folder: str, saved: Any, turn: Any, together: Any, results: Any) -> None:
    transformers.utils.logging.disable_progress_bar()
    row: dict[str, float] = {}
    models = []

    def load() -> None:
        config, start = MODELS[name](), time.perf_counter()
        models.append(AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=0))
        torch.cuda.synchronize()
        row["load s"], row["GiB"] = time.perf_counter() - start, torch.cuda.memory_allocated() / 2**30
        row["load peak / final"] = torch.cuda.max_memory_allocated() / torch.cuda.memory_allocated()
        if isinstance(config, DynQuantConfig):
            print(name, Counter((layer.bits, layer.group_size) for layer in report(models[0]).layers), flush=True)

    def measure(repeats: int) -> None:
        row["eager tok/s"] = tokens_per_second(models[0], 1, 64, repeats)
        for batch in (4, 16):
            row[f"batch {batch}"] = tokens_per_second(models[0], batch, 32, 1)
        row["prefill 2048 ms"] = prefill_ms(models[0], repeats)
        if name != "NF4":  # its quantizer does not let `generate` compile
            row["static tok/s"] = tokens_per_second(models[0], 1, 256, min(repeats, 2), **STATIC)

    def profile() -> None:
        row["static GPU ms/token"] = busy_ms_per_token(models[0], 256)

    def attempt(step: Any, *arguments: Any) -> None:
        try:
            step(*arguments)
        except Exception:  # the other processes are waiting for this one
            print(name, traceback.format_exc(), flush=True)
        print(name, step.__name__, {key: round(value, 2) for key, value in row.items()}, flush=True)

    torch.cuda.init()
    saved.wait()
    with turn:
        attempt(load)
    together.wait()
    attempt(measure, 1)  # warms up and compiles
    together.wait()
    for column in COLUMNS[3:]:
        row.pop(column, None)
    with turn:
        attempt(measure, 3)
        if name != "NF4":
            attempt(profile)
    results.put((name, row, sum(torch._dynamo.utils.counters["graph_break"].values())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    names = [name for name in arguments.models if name != "NF4" or importlib.util.find_spec("bitsandbytes")]
    context = multiprocessing.get_context("spawn")
    shared = context.Event(), context.Lock(), context.Barrier(len(names)), context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            context.Process(target=run, args=(name, folder, *shared), daemon=False).start()
        random_llama("bf16", num_hidden_layers=arguments.layers).save_pretrained(folder, max_shard_size="4GB")
        torch.cuda.empty_cache()
        shared[0].set()
        rows = {name: (row, breaks) for name, row, breaks in (shared[3].get() for _ in names)}
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print(f"| Model | {' | '.join(COLUMNS)} | graph breaks |\n|---|{'--:|' * (len(COLUMNS) + 1)}")
    for name in names:
        row, breaks = rows[name]
        print(f"| {name} | {' | '.join(f'{row[c]:.4g}' if c in row else '' for c in COLUMNS)} | {breaks} |")


if __name__ == "__main__":
    main()
