"""Takes a fine-tune all the way to other runtimes, each step in a new process, and checks how much of it arrives.

    python scripts/check_shipping.py FOLDER

It trains SmolLM2-135M-Instruct with TRL on the default config, reopens the adapter, merges it, and exports it to
compressed-tensors and GGUF, from the adapter and from the merged model. It needs trl, compressed-tensors and the gguf
extra, and imports nothing from the checkout.
"""

import argparse
import json
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAST_KEPT = 0.85
SOURCES = ("adapter", "merged")
THINGS = {
    "billing": ["invoice", "refund", "receipt", "subscription"],
    "delivery": ["parcel", "shipment", "order", "courier"],
    "devices": ["laptop", "printer", "router", "phone"],
}
FAULTS = {"low": ["looks odd", "is a little late"], "high": ["is gone", "failed again"]}
OPENINGS = ["Hello,", "Good morning,", "Please help:", "Sorry, but", "Hi there,"]


def examples(held_out: bool) -> list[dict[str, str]]:
    """Made-up support tickets, and where each goes. A tenth are held out."""
    rows = [
        {"prompt": f"{opening} my {thing} {fault}.\nRoute:", "completion": f" team={team}; priority={priority}"}
        for team, things in THINGS.items()
        for priority, faults in FAULTS.items()
        for thing in things
        for fault in faults
        for opening in OPENINGS
    ]
    random.Random(0).shuffle(rows)
    return rows[:24] if held_out else rows[24:]


def record_loss(name: str, encode: Callable[[str], list[int]], predict: Callable[[list[int]], Any]) -> None:
    """The mean over the tokens of the held-out answers."""
    import torch

    losses = []
    for row in examples(held_out=True):
        start, ids = len(encode(row["prompt"])), encode(row["prompt"] + row["completion"])
        with torch.no_grad():
            logits = torch.as_tensor(predict(ids)).float().cpu()[start - 1 : len(ids) - 1]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(ids[start:]), reduction="none"))
    Path(f"{name}.loss").write_text(str(float(torch.cat(losses).mean())))


def record_model(name: str, model: Any, tokenizer: Any) -> None:
    import torch

    model.eval()
    record_loss(name, tokenizer.encode, lambda ids: model(torch.tensor([ids], device=model.device)).logits[0])


def train() -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
    from trl import SFTConfig, SFTTrainer

    from dynquant_hf import DynQuantConfig

    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=DynQuantConfig(), dtype="float32")
    record_model("before", model, tokenizer := AutoTokenizer.from_pretrained(MODEL))
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "bf16": False}
    trainer = SFTTrainer(
        model,
        SFTConfig("run", max_steps=30, learning_rate=3e-4, per_device_train_batch_size=4, **quiet),
        train_dataset=Dataset.from_list(examples(held_out=False)),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model("adapter")
    record_model("trained", trainer.model, tokenizer)


def export() -> None:
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import dynquant_hf

    for source, auto in zip(SOURCES, (AutoPeftModelForCausalLM, AutoModelForCausalLM), strict=True):
        model, tokenizer = auto.from_pretrained(source), AutoTokenizer.from_pretrained(source)
        record_model(source, model, tokenizer)
        for path in (f"{source}.compressed", f"{source}.gguf"):
            dynquant_hf.export(model, path, tokenizer=tokenizer)


def serve() -> None:
    sys.modules["dynquant_hf"] = None  # type: ignore[assignment]
    from llama_cpp import Llama
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def record_file(file: str) -> None:
        engine = Llama(file, n_ctx=64, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)

        def predict(ids: list[int]) -> Any:
            engine.reset()
            engine.eval(ids)
            return engine.scores

        record_loss(file, lambda text: engine.tokenize(text.encode()), predict)

    for source in SOURCES:
        folder = f"{source}.compressed"
        record_model(folder, AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder))
        record_file(f"{source}.gguf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--step", choices=("train", "export", "serve"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        return {"train": train, "export": export, "serve": serve}[arguments.step]()
    arguments.folder.mkdir(parents=True)
    step, merge = (Path(__file__).resolve(), ".", "--step"), ("-m", "dynquant_hf", "merge", "adapter", "-o", "merged")
    for words in ((*step, "train"), merge, (*step, "export"), (*step, "serve")):
        subprocess.run([sys.executable, *words], cwd=arguments.folder, stdout=sys.stderr, check=True)
    losses = {file.stem: float(file.read_text()) for file in sorted(arguments.folder.glob("*.loss"))}
    before, trained = losses.pop("before"), losses.pop("trained")
    kept = {name: (before - loss) / (before - trained) for name, loss in losses.items()}
    print(json.dumps({"before": before, "trained": trained, "losses": losses, "kept": kept}, indent=2))
    if before - trained < 1:
        sys.exit("The fine-tune gained too little to judge by.")
    if abs(losses["adapter"] - trained) > 1e-3:
        sys.exit("The reopened adapter is not the model that was trained.")
    if lost := [name for name, share in kept.items() if not share >= LEAST_KEPT]:
        sys.exit(f"{', '.join(lost)} kept less than {LEAST_KEPT:.0%} of the gain.")


if __name__ == "__main__":
    main()
