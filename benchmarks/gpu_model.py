"""Stock `generate` on the GPU, for a random Llama-3-8B that is quantized as it loads, beside its peers.

Every timed call has a prompt length that its process has not seen, and the prompt's time is included. A rate is the
median of three calls. Each model has its own process: they load one at a time, warm up side by side, and are timed
one at a time. It writes a 16 GB checkpoint.

    python benchmarks/gpu_model.py
    python benchmarks/gpu_model.py --keep FOLDER   # a later run loads the saved models, with no probe
"""

import argparse
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from random_llama import random_llama, random_mixture, with_tinygemm
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.activations import ACT2FN

from dynquant_hf import DynQuantConfig, report

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
CONFIGS = {
    "ours": DynQuantConfig,
    "ours, embeddings packed": lambda: DynQuantConfig(quantize_embeddings=True),
    "ours, trellis": lambda: DynQuantConfig(encoding="trellis"),
    "ours, Qwen3-30B-A3B": None,
    "ours, Qwen3-30B-A3B, trellis": None,
    "bf16": lambda: None,
    "NF4": lambda: BitsAndBytesConfig(**NF4),
    "tinygemm, compiled": lambda: None,
}
NEW_TOKENS, REPEATS = 256, 3
#: An uncaptured model's rate does not depend on the length, and 256 tokens would take it half a minute.
FEW_TOKENS = 24
_unseen = itertools.count()


class Streamer:
    def put(self, tokens: torch.Tensor) -> None:
        tokens.tolist()

    def end(self) -> None:
        pass


def timed(function: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def seconds(model: Any, new: int = NEW_TOKENS, batch: int = 1, prompt: int = 32, **options: Any) -> float:
    ids = torch.randint(1, 1000, (batch, prompt + next(_unseen)), device="cuda")
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "max_new_tokens": new} | options
    return timed(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options))


def rate(model: Any, new: int = NEW_TOKENS, batch: int = 1, **options: Any) -> float:
    return batch * new / statistics.median(seconds(model, new, batch, **options) for _ in range(REPEATS))


def load(name: str, folder: Path, row: dict[str, float]) -> Any:
    make = CONFIGS[name]
    if make is None:
        return random_mixture(coded=name.endswith("trellis"))
    saved, start = folder / name, time.perf_counter()
    if saved.exists():
        return AutoModelForCausalLM.from_pretrained(saved, device_map=0)
    model = AutoModelForCausalLM.from_pretrained(folder / "float", quantization_config=make(), device_map=0)
    torch.cuda.synchronize()
    row["Load, s"] = time.perf_counter() - start
    row["Peak of the load over the result"] = torch.cuda.max_memory_allocated() / torch.cuda.memory_allocated()
    if name.startswith("ours"):
        print(name, Counter((layer.bits, layer.group_size) for layer in report(model).layers), flush=True)
        model.save_pretrained(saved)
    return with_tinygemm(model) if name.startswith("tinygemm") else model


def measure_ours(model: Any, row: dict[str, float], every_case: bool) -> None:
    first = seconds(model)
    row["Batch 1, greedy"] = rate(model)
    row["First call's extra time, s"] = first - NEW_TOKENS / row["Batch 1, greedy"]
    assert report(model).generation == "fused step", report(model).generation
    row["Batch 16"] = rate(model, batch=16)
    if not every_case:
        return
    row["Sampling with top-p, streamed"] = rate(model, do_sample=True, top_p=0.9, streamer=Streamer())
    row["After a prompt of 4,096"] = rate(model, prompt=4096)
    row["MB beyond the cache"] = beyond_the_cache(model)
    row["With disable_compile=True"] = rate(model, FEW_TOKENS, disable_compile=True)
    adapted = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).eval()
    row["Rank 16 adapter on all linear layers"] = rate(adapted)
    assert report(adapted).generation == "fused step", report(adapted).generation
    model = adapted.unload()
    for block in model.model.layers:  # the fused step does not know this activation
        block.mlp.act_fn = ACT2FN["gelu"]
    first = seconds(model)
    row["On the second tier"] = rate(model)
    row["First call's extra time there, s"] = first - NEW_TOKENS / row["On the second tier"]
    assert report(model).generation.startswith("captured forward"), report(model).generation


def beyond_the_cache(model: Any) -> float:
    """What is allocated at the last token, less the model and the keys and values of the tokens so far."""
    config, before, held = model.config, torch.cuda.memory_allocated(), []
    each = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        held.append(torch.cuda.memory_allocated() - before - each * ids.shape[1])
        return scores

    seconds(model, logits_processor=[note])
    return max(held) / 1e6


def run(name: str, folder: Path, written: Any, turn: Any, together: Any, results: Any) -> None:
    transformers.utils.logging.disable_progress_bar()
    row: dict[str, float] = {}
    models: list[Any] = []
    # One length of cache for all calls, since each new one would be compiled again.
    static = {"cache_implementation": "static", "max_cache_len": 512} if name.endswith("compiled") else {}

    def start() -> None:
        models.append(load(name, folder, row))
        torch.cuda.empty_cache()
        row["GiB"] = torch.cuda.memory_allocated() / 2**30

    def warm_up() -> None:
        """A plain forward pass pays for CUDA's own start, so that ours' first call shows only what is ours."""
        if name.startswith("ours"):
            seconds(models[0], 1)
        else:
            row["First call's extra time, s"] = seconds(models[0], 4, **static)

    @torch.no_grad()
    def measure() -> None:
        (model,), ids = models, torch.randint(1000, (1, 2048), device="cuda")
        prefill = [timed(lambda: model(ids, logits_to_keep=1)) for _ in range(REPEATS + 1)]
        row["Prefill of 2,048, ms"] = 1000 * statistics.median(prefill[1:])
        if name.startswith("ours"):
            measure_ours(model, row, every_case=name in ("ours", "ours, trellis"))
        elif static:
            row["Batch 1, greedy"] = rate(model, **static)
        else:
            del row["First call's extra time, s"]
            row["Batch 1, greedy"], row["Batch 16"] = (rate(model, FEW_TOKENS, batch) for batch in (1, 16))

    def attempt(step: Callable[[], None]) -> None:
        try:
            step()
        except Exception:  # the other processes are waiting for this one
            print(name, traceback.format_exc(), flush=True)

    torch.cuda.init()
    written.wait()
    with turn:
        attempt(start)
    attempt(warm_up)
    together.wait()
    with turn:
        attempt(measure)
    results.put((name, row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--keep", type=Path, help="a folder for the float and the quantized checkpoints")
    arguments = parser.parse_args()
    names = [name for name in arguments.models if name != "NF4" or importlib.util.find_spec("bitsandbytes")]
    os.environ.setdefault("DYNQUANT_CACHE", "0")  # every load is a first one
    context = multiprocessing.get_context("spawn")
    shared = context.Event(), context.Lock(), context.Barrier(len(names)), context.Queue()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        for name in names:
            context.Process(target=run, args=(name, folder, *shared), daemon=False).start()
        if not (folder / "float").exists():
            random_llama().save_pretrained(folder / "float", max_shard_size="4GB")
            torch.cuda.empty_cache()
        shared[0].set()
        rows = dict(shared[3].get() for _ in names)
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print(f"| Tokens/s unless stated | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for case in dict.fromkeys(case for name in names for case in rows[name]):
        print(f"| {case} | {' | '.join(f'{rows[n][case]:.4g}' if case in rows[n] else '' for n in names)} |")


if __name__ == "__main__":
    main()
