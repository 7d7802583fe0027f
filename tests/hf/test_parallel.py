import os
import subprocess
import sys
from pathlib import Path

from tests.models import load, tiny_model


def test_tensor_parallelism_on_two_ranks(checkpoint, tmp_path):
    # Half of down_proj's 192 inputs is one and a half groups.
    tiny_model(attention_bias=True, mlp_bias=True).save_pretrained(tmp_path / "float")
    load(tmp_path / "float", options={"group_size": 64}).save_pretrained(tmp_path / "packed")
    load(tmp_path / "float", options={"quantize_embeddings": True}).save_pretrained(tmp_path / "embeddings")
    load(checkpoint(intermediate_size=160)).save_pretrained(tmp_path / "odd")
    coded = {"encoding": "trellis", "calibration": None}
    load(checkpoint(num_hidden_layers=1), options=coded).save_pretrained(tmp_path / "trellis")
    for name, skip in (("experts", None), ("float experts", ["experts"])):
        options = {"calibration": None, "bits": 4, "modules_to_not_convert": skip}
        load(checkpoint("mixtral"), options=options).save_pretrained(tmp_path / name)
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = subprocess.run(
        [sys.executable, "-m", *launch, "-m", "tests.hf.parallel_worker", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-6000:]
