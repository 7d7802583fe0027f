"""A Trainer run on a distributed engine. Each rank of `python -m tests.lora.engines FOLDER` runs FOLDER/runs.pt."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments, training_args
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from dynquant_hf.nn.surgery import packed_modules
from tests.lora.adapters import adapt, assert_near, lora
from tests.lora.launch import launch
from tests.lora.training import ARGUMENTS, ROWS, losses
from tests.models import load

FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}}


@dataclass
class Run:
    checkpoint: Path
    #: Changes to the TrainingArguments, the DynQuantConfig and the LoraConfig.
    arguments: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    adapter: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    checkpointing: bool = False
    #: The run whose second step this one starts from.
    resumes: str | None = None
    #: A ZeRO-3 config changes how transformers loads a model, if the TrainingArguments are made first.
    arguments_first: bool = False


def allow_cpus():
    """accelerate offers FSDP and DeepSpeed only on accelerators, although both run over gloo."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_GPU)
    training_args.is_torch_bf16_gpu_available = lambda: True


def train(run, folder):
    """Under a launcher the ranks share each batch. Otherwise this is one process on the CPU, with no engine."""
    ranks = int(os.environ.get("WORLD_SIZE", 0))
    changes = {"use_cpu": False, "per_device_train_batch_size": len(ROWS) // ranks} | run.arguments if ranks else {}

    def make_arguments():
        return TrainingArguments(str(folder), **ARGUMENTS | changes)

    unset_hf_deepspeed_config()
    early = make_arguments() if run.arguments_first else None
    options = {"calibration": None} | run.options
    model = load(run.checkpoint, options=options, dtype=run.dtype, device_map=None if ranks else "cpu")
    model = adapt(model, lora(**run.adapter))
    if run.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    trainer = Trainer(model, early or make_arguments(), train_dataset=ROWS)
    start = run.resumes and str(folder.parent / run.resumes / "checkpoint-2")
    found = {"losses": losses(trainer, resume_from_checkpoint=start), "wrapper": type(trainer.model_wrapped).__name__}
    codes = [layer.codes for layer in packed_modules(model).values()]
    found["sharded"] = all(hasattr(each, "to_local") or hasattr(each, "ds_tensor") for each in codes)
    found["backends"] = {layer.backend for layer in packed_modules(model).values()}
    found["evaluated"] = trainer.evaluate(ROWS)["eval_loss"]
    found["saved"] = str(folder / "checkpoint-4")
    found["adapter"] = load_file(folder / "checkpoint-4" / "adapter_model.safetensors")
    return found


def train_on_ranks(runs, folder, **options):
    torch.save(runs, folder / "runs.pt")
    return launch("tests.lora.engines", folder=folder, **options)[0]


def assert_same_training(found, expected, in_16_bits=False):
    """Adam makes a whole step of a tiny gradient, so rounding to 16 bits shows in the weights more than in the loss."""
    assert expected["losses"][-1] < expected["losses"][0] - 0.02
    for name in ("losses", "evaluated"):
        assert found[name] == pytest.approx(expected[name], abs=0.02 if in_16_bits else 1e-3)
    assert_near(found["adapter"], expected["adapter"], 0.15 if in_16_bits else 0.01)


def main(folder):
    runs = torch.load(folder / "runs.pt", weights_only=False)
    if not torch.cuda.is_available():
        allow_cpus()
        if any("deepspeed" in run.arguments for run in runs.values()):
            from deepspeed.ops import __compatible_ops__

            __compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first, and gloo does as well
    found = {name: train(run, folder / name) for name, run in runs.items()}
    torch.save(found, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
