"""What each of two gloo processes runs: `python -m tests.lora.ranks CHECKPOINT FOLDER`, under torchrun's variables."""

import copy
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import accelerate.accelerator
import torch
import torch.distributed as dist
from accelerate.utils import FullyShardedDataParallelPlugin
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from dynquant_hf import merge_lora
from dynquant_hf.nn.surgery import packed_modules
from tests.lora.adapters import adapt
from tests.lora.engines import FSDP2, Run, allow_cpus, train
from tests.lora.training import losses, trainer_for
from tests.models import load, token_ids

OPTIONS = {"quantize_embeddings": True}
TRELLIS = {"encoding": "trellis", "calibration": None}


def shard(model, device="cpu", **options):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for block in model.get_base_model().model.layers:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def shard_with_accelerate(model):
    """What `Accelerator.prepare` does for FSDP2, which it offers only on accelerators. Rank 0 sends the weights."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=True
    )
    accelerator = SimpleNamespace(
        state=SimpleNamespace(fsdp_plugin=plugin),
        device=torch.device("cpu"),
        is_main_process=dist.get_rank() == 0,
        mixed_precision="no",
    )
    return accelerate.accelerator.fsdp2_prepare_model(accelerator, model)


def steps(model, rank=0, ranks=1):
    """The losses of three steps on this rank's share of one batch."""
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], 0.5)
    ids, found = token_ids(4).chunk(ranks)[rank].to(model.device), []
    for _ in range(3):
        loss = model.train()(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return torch.tensor(found)


def main(checkpoint, folder):
    dist.init_process_group("gloo")
    rank, base = dist.get_rank(), load(checkpoint, options=OPTIONS)
    found = {"base": copy.deepcopy(base.state_dict())}
    for name, policy in {"fsdp": MixedPrecisionPolicy(), "mixed": MixedPrecisionPolicy(torch.bfloat16)}.items():
        model = adapt(copy.deepcopy(base))
        if policy.param_dtype is None:  # torch 2.11 does not cast a block's inputs when it recomputes
            model.gradient_checkpointing_enable()
        found[name] = steps(shard(model, mp_policy=policy), rank, 2)
    found["held"] = sum(
        t.to_local().nbytes for m in packed_modules(model).values() for t in m.packed.tensors().values()
    )
    whole = {key: tensor.full_tensor() for key, tensor in model.state_dict().items() if "lora_" in key}
    model.save_pretrained(folder / "sharded", state_dict=whole, is_main_process=rank == 0)
    try:
        merge_lora(model)
    except ValueError as error:
        found["merging"] = str(error)
    found["trellis"] = steps(shard(adapt(load(checkpoint, options=TRELLIS))), rank, 2)
    found["folder"] = str(folder)
    model = adapt(base)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    trainer = trainer_for(model, folder / "ddp", per_device_train_batch_size=2, ddp_backend="gloo")
    found["ddp"], found["wrapper"] = losses(trainer), type(trainer.model_wrapped).__name__
    found["adapter"] = {name: value for name, value in model.state_dict().items() if "lora_" in name}
    # The variables that `accelerate launch` sets for FSDP change how transformers loads on the other ranks.
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    found["accelerate"] = steps(shard_with_accelerate(adapt(load(checkpoint, options=OPTIONS))), rank, 2)
    allow_cpus()
    found["trainer"] = train(Run(checkpoint, FSDP2, OPTIONS, checkpointing=True), folder / "trainer")
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
