"""Times a LoRA step on a random Llama-3-8B over bf16, NF4 and both our encodings.

Rank 16 on all linear layers, bf16 autocast and fused AdamW. Host time is how long Python takes to issue a step; where
it nears the step time, the GPU is waiting. A base that ends in "+liger" gets Liger's kernels, and one that ends in
"+stock" is held to PEFT's own path. The chunked loss is TRL's. The trellis has random codes, which spares its search.

    python benchmarks/lora_gpu.py
    python benchmarks/lora_gpu.py --bases ours nf4+liger --cases short checkpointed
    python benchmarks/lora_gpu.py --tiny --device cpu     # only tries the script
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from peft import LoraConfig, get_peft_model
from random_llama import random_llama
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from dynquant_hf import DynQuantConfig, report

CONFIGS = {
    "ours": DynQuantConfig,
    "nf4": partial(BitsAndBytesConfig, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"),
}
TINY = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 512}


class Case(NamedTuple):
    rows: int
    length: int
    #: None leaves it as the model has it.
    checkpointed: bool | None = True
    chunked_loss: bool = False
    #: The rows' lengths are spread evenly round half of `length`.
    half_padding: bool = False
    warm_up: int = 2
    steps: int = 3


CASES = {
    "short": Case(1, 2048, checkpointed=False, warm_up=3, steps=10),
    "checkpointed": Case(1, 2048, warm_up=3, steps=10),
    "long": Case(1, 8192),
    "long-chunked": Case(1, 8192, chunked_loss=True),
    "batch": Case(8, 1024),
    "batch-padded": Case(8, 1024, half_padding=True),
    "longest": Case(1, 32768, chunked_loss=True, warm_up=1, steps=1),
}


def inputs_for(model: Any, case: Case, tiny: bool) -> dict[str, Any]:
    length = case.length // 64 if tiny else case.length
    ids = torch.randint(model.config.vocab_size, (case.rows, length), device=model.device)
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    if case.half_padding:
        lengths = (torch.arange(case.rows) + 0.5) * length / case.rows
        mask = (torch.arange(length) < lengths[:, None]).to(ids)
        inputs |= {"attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    if case.chunked_loss:
        from trl.trainer.utils import add_fused_lm_head

        if "forward" not in vars(model.get_base_model()):
            add_fused_lm_head(model.get_base_model())
        inputs["fused_lm_head"] = True
    return inputs


def time_steps(model: Any, case: Case, tiny: bool) -> str:
    """The cells of a table row: median (least) step time, host time, peak memory."""
    inputs, on_gpu = inputs_for(model, case, tiny), model.device.type == "cuda"
    if case.checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif case.checkpointed is not None:
        model.gradient_checkpointing_disable()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    steps, issued = [], []
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(case.warm_up + case.steps):
        start = time.perf_counter()
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        issued.append(1000 * (time.perf_counter() - start))
        if not loss.isfinite():  # waits for all that was issued
            raise FloatingPointError(f"the loss is {loss.item()}")
        steps.append(1000 * (time.perf_counter() - start))
    steps, host = steps[case.warm_up :], statistics.median(issued[case.warm_up :])
    peak = f"{torch.cuda.max_memory_allocated() / 2**30:.2f}" if on_gpu else ""
    return f"{statistics.median(steps):.0f} ({min(steps):.0f}) | {host:.0f} | {peak}"


def load(base: str, folder: Path, arguments: argparse.Namespace) -> Any:
    kind, _, variant = base.partition("+")
    if kind == "trellis":
        model = random_llama(arguments.device, coded=True, **TINY if arguments.tiny else {})
    else:
        options = {"quantization_config": CONFIGS[kind]()} if kind in CONFIGS else {}
        model = AutoModelForCausalLM.from_pretrained(folder, device_map=arguments.device, **options)
    if variant == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
    elif variant == "stock":
        model.model.layers[0].register_forward_hook(lambda *_: None)
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()


def print_rows(base: str, model: Any, cases: list[str], tiny: bool = False) -> None:
    for name in cases:
        try:
            cells = time_steps(model, CASES[name], tiny)
        except torch.OutOfMemoryError:
            cells = "out of memory | |"
        path = report(model).training if base.startswith(("ours", "trellis")) else ""
        print(f"| {base} | {name} | {cells} | {path} |", flush=True)


def run(base: str, folder: Path, arguments: argparse.Namespace, together: Any, turn: Any) -> None:
    """All bases load at once, each in a process of its own, and are then timed in turn."""
    transformers.utils.logging.disable_progress_bar()
    try:
        model = load(base, folder, arguments)
        torch.cuda.empty_cache()
    finally:
        together.wait()
    with turn:
        print_rows(base, model, arguments.cases, arguments.tiny)
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    bases = [kind + variant for kind in (*CONFIGS, "trellis", "bf16") for variant in ("", "+stock", "+liger")]
    parser.add_argument("--bases", nargs="+", default=["ours", "nf4", "nf4+liger"], choices=bases)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--keep", type=Path, help="a folder for the float checkpoint, which takes 16 GB")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true")
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else arguments.device, torch.__version__, "\n")
    with tempfile.TemporaryDirectory() as scratch:
        if not ((folder := arguments.keep or Path(scratch)) / "config.json").exists():
            random_llama(arguments.device, **TINY if arguments.tiny else {}).save_pretrained(folder)
            torch.cuda.empty_cache()
        print("| base | case | step ms | host ms | peak GiB | path |\n|---|---|--:|--:|--:|---|", flush=True)
        shared = folder, arguments, context.Barrier(len(arguments.bases)), context.Lock()
        processes = [context.Process(target=run, args=(base, *shared)) for base in arguments.bases]
        for each in processes:
            each.start()
        for each in processes:
            each.join()


if __name__ == "__main__":
    main()
