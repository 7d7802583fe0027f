"""LoRA on the experts of Granite MoE, packed and float: the held-out loss on Banking77, as in lora_cpu.py.

Only the experts are adapted. All bases get the same start and the same batches, each in a process of its own.
The base "float-experts" is the quantized model with only its experts left float.

    python benchmarks/lora_experts.py DATA            # DATA holds banking77.train.csv and banking77.test.csv
    python benchmarks/lora_experts.py DATA --merge    # also the loss after merge_lora
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from lora_cpu import Batch, held_out_loss, read_batches
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from dynquant_hf import DynQuantConfig, merge_lora

BANKS = ["experts.gate_up_proj", "experts.down_proj"]
BASES = ["packed", "float-experts", "float"]
RANK, LEARNING_RATE = 8, 1e-3


def train(model: Any, batches: list[Batch]) -> None:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch in batches:
        model.train()(**batch, use_cache=False).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def measure(kind: str, arguments: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def read(split: str, count: int) -> list[Batch]:
        batches = read_batches(arguments.data / f"banking77.{split}.csv", tokenizer, count)
        return [{key: tensor.to(arguments.device) for key, tensor in batch.items()} for batch in batches]

    config = DynQuantConfig(modules_to_not_convert=["experts"]) if kind == "float-experts" else DynQuantConfig()
    options = {} if kind == "float" else {"quantization_config": config}
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=arguments.dtype, device_map=arguments.device, **options
    )
    if kind != "packed":  # PEFT would keep a second copy of every bank for the backward pass
        model.gradient_checkpointing_enable({"use_reentrant": False})
    held_out = read("test", arguments.held_out)
    print(f"| {kind} | {held_out_loss(model, held_out):.3f} |", end="", flush=True)
    torch.manual_seed(arguments.seed)
    model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=[], target_parameters=BANKS))
    train(model, read("train", arguments.steps))
    print(f" {held_out_loss(model, held_out):.3f} |", end="", flush=True)
    merges = arguments.merge and kind == "packed"
    print(f" {held_out_loss(merge_lora(model), held_out):.3f} |" if merges else " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of Banking77")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--bases", nargs="+", default=BASES, choices=BASES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["bfloat16", "float32"])
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--held-out", type=int, default=32, help="the number of batches of 8 test messages")
    parser.add_argument("--seed", type=int, default=0, help="for the adapter's start")
    parser.add_argument("--merge", action="store_true")
    arguments = parser.parse_args()
    print("| base | loss before | loss after | loss merged |\n|---|--:|--:|--:|", flush=True)
    for kind in arguments.bases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(measure, kind, arguments).result()


if __name__ == "__main__":
    main()
