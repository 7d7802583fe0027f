"""Starts the ranks of a distributed test on loopback, with the variables that torchrun would set."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch


def launch(module, *arguments, folder, ranks=2, gpu=False):
    """Runs `python -m module ARGUMENTS FOLDER` on each rank, and returns what each saved as FOLDER/RANK.pt."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    shared |= {} if gpu else {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    command, root = [sys.executable, "-m", module, *arguments, folder], Path(__file__).parents[2]
    names = [str(rank) for rank in range(ranks)]
    workers = [subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}, cwd=root) for rank in names]
    try:
        assert [worker.wait(600) for worker in workers] == [0] * ranks
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in names]
