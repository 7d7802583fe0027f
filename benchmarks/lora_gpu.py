"""Times a LoRA step on a random Llama-3-8B over bf16, NF4 and both our encodings, with and without checkpointing.

Rank 16 on all linear layers, one sequence of 2048 tokens, bf16 autocast and fused AdamW. Host time is how long Python
takes to issue a step; where it nears the step time, the GPU is waiting.

    python benchmarks/lora_gpu.py
    python benchmarks/lora_gpu.py --tiny --device cpu     # only tries the script
"""

import argparse
import gc
import statistics
import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from random_llama import KINDS, random_llama

WARM_UP, STEPS = 3, 10
TINY = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 512}


def time_steps(model: Any, ids: torch.Tensor) -> str:
    """The cells of a table row: median (least) step time, host time, peak memory."""
    on_gpu = ids.is_cuda
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    steps, issued = [], []
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        with torch.autocast(ids.device.type, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        issued.append(1000 * (time.perf_counter() - start))
        if not loss.isfinite():  # waits for all that was issued
            raise FloatingPointError(f"the loss is {loss.item()}")
        steps.append(1000 * (time.perf_counter() - start))
    steps, host = steps[WARM_UP:], statistics.median(issued[WARM_UP:])
    peak = f"{torch.cuda.max_memory_allocated() / 2**30:.2f}" if on_gpu else ""
    return f"{statistics.median(steps):.0f} ({min(steps):.0f}) | {host:.0f} | {peak}"


def table_row(kind: str, device: str, tiny: bool) -> str:
    model = random_llama(kind, device, **TINY if tiny else {})
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    ids = torch.randint(model.config.vocab_size, (1, 32 if tiny else 2048), device=device)
    plain = time_steps(model, ids)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return f"{plain} | {time_steps(model, ids)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bases", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else arguments.device, torch.__version__, "\n")
    print("| base | step ms | host ms | peak GiB | checkpointed: step ms | host ms | peak GiB |\n|---|" + "--:|" * 6)
    for kind in arguments.bases:
        try:
            cells = table_row(kind, arguments.device, arguments.tiny)
        except Exception as error:  # one base's failure must not hide the others
            cells = f"failed: {error!r:.200}"
        print(f"| {kind} | {cells} |", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
