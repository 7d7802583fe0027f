"""Every command, flag and environment variable of version 0.1.0, and each way to start the command."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from tiny import load, quantized, same_bytes

from dynquant_hf import evaluate, report
from optimum.commands import optimum_cli

(SCRIPT,) = entry_points(group="console_scripts", name="dynquant")
COMMON = "--device cpu --dtype float32 --trust-remote-code"


def dynquant(line, code=0, main=None):
    """Standard output, or standard error if the command is to fail."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["dynquant", *line.split()]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        (main or SCRIPT.load())()
    assert (stop.value.code or 0) == code, (line, out.getvalue(), err.getvalue())
    return (err if code else out).getvalue()


def data(line):
    return json.loads(dynquant(f"{line} --json"))


def help_and_errors():
    assert dynquant("--version").startswith("dynquant-hf ")
    for command in ("quantize", "inspect", "eval", "bench", "export", "doctor", "install-cuda"):
        assert command in dynquant("--help") and "--json" in dynquant(f"{command} -h")
    assert "--wrong" in dynquant("doctor --wrong", code=2)
    assert "not quantized" in dynquant("inspect llama", code=1)
    with patch.dict(os.environ, DYNQUANT_TRACEBACK="1"), pytest.raises(ValueError, match="not quantized"):
        dynquant("inspect llama")


def quantize():
    lines = {
        "--max-size 90kB --calibration none": {"max_size": "90kB", "calibration": None},
        "--bits 3 --group-size 32 --calibration text.txt --effort best --quantize-embeddings": (
            {"bits": 3, "group_size": 32, "calibration": "text.txt", "effort": "best", "quantize_embeddings": True}
        ),
        "--skip up_proj --modules-to-not-convert o_proj --override v_proj=6 --overrides k_proj=2 --calibration auto": (
            {"modules_to_not_convert": ["up_proj", "o_proj"], "overrides": {"v_proj": 6, "k_proj": 2}}
        ),
        "--target-bits 5 --portable --calibration none --backend cpu --revision main": (
            {"target_bits": 5, "portable": True, "calibration": None}
        ),
    }
    for line, options in lines.items():
        found = data(f"quantize llama -o packed --overwrite {line} {COMMON}")
        assert same_bytes(load("packed"), quantized(**options)), line
        assert (found["output"], found["nbytes"]) == ("packed", report(load("packed")).nbytes)
    assert Path("packed/README.md").is_file() and Path("packed/tokenizer.json").is_file()
    assert "--overwrite" in dynquant("quantize llama --output packed", code=1)
    for dtype, expected in {"auto": "float32", "float16": "float16", "bfloat16": "bfloat16"}.items():
        dynquant(
            f"quantize llama --output {dtype} --dtype {dtype} --device auto --effort fast --bits 4 --calibration none"
        )
        assert load(dtype).dtype == getattr(torch, expected)


def inspect_and_eval():
    found, listed = data("inspect packed --trust-remote-code"), report(load("packed"))
    assert (found["bits_per_weight"], found["nbytes"]) == (listed.bits_per_weight, listed.nbytes)
    assert found["layers"][0].keys() >= {"name", "shape", "bits", "group_size", "nbytes", "error", "backend"}
    assert found["float_layers"][0].keys() >= {"name", "shape", "nbytes", "reason"}
    assert "down_proj" in dynquant("inspect packed --plot widths.svg") and "<svg" in Path("widths.svg").read_text()
    found = data(f"eval packed --reference llama --text text.txt --max-tokens 48 {COMMON}")
    expected = evaluate(load("packed"), "llama", "text.txt", max_tokens=48)
    for name in ("kl", "perplexity", "reference_perplexity", "top1_agreement", "tokens"):
        assert found[name] == pytest.approx(getattr(expected, name))


def bench():
    found = data(f"bench --features 64 --bits 3 --bits 8 --tokens 1 --tokens 5 {COMMON}")
    assert (found["device"], found["backend"], found["features"], found["tokens"]) == ("cpu", "cpu", 64, [1, 5])
    assert found["microseconds"].keys() == {"float32", "3-bit", "8-bit"}
    found = data(f"bench packed --tokens 8 --new-tokens 4 {COMMON}")
    (run,) = found["runs"]
    assert (found["backends"], found["new_tokens"], run["prompt_tokens"]) == (["cpu"], 4, 8)
    assert run["prefill_tokens_per_second"] > 0 and run["decode_tokens_per_second"] > 0


def export():
    dynquant("export packed -o exported")
    found = data("export packed --output exported --format compressed-tensors --overwrite --trust-remote-code")
    assert (found["output"], found["format"]) == ("exported", "compressed-tensors")
    assert "compressed-tensors" in Path("exported/config.json").read_text()


def doctor():
    """test_program.py has set DYNQUANT_CPU_ISA and DYNQUANT_NATIVE_PATH."""
    found = data("doctor")
    cpu = found["devices"][0]
    assert found["ok"] and found["versions"]["torch"] and found["platform"]
    assert (cpu["backend"], cpu["slower"], cpu["problems"]) == ("cpu", False, []) and "complete" in cpu["rejected"]
    assert found["environment"]["DYNQUANT_CPU_ISA"] == "portable" and "portable" in cpu["name"]
    assert Path(found["modules"]["cpu"]["path"]).parent == Path(os.environ["DYNQUANT_NATIVE_PATH"])
    with patch.dict(os.environ, DYNQUANT_BACKEND="reference"):
        dynquant("doctor --strict", code=1)


def install_cuda():
    """Only the plan: a real build takes minutes."""
    if sys.platform != "linux":
        assert "Linux" in dynquant("install-cuda --dump", code=1)
        return
    plan = data("install-cuda --dump --nvcc text.txt --arch 86 --arch 9.0+PTX --prefix tools")
    assert (plan["architectures"], plan["prefix"]) == (["86", "9.0+PTX"], str(Path("tools").resolve()))
    assert Path(plan["nvcc"]).name == "text.txt"
    if plan["driver"] is None or float(plan["driver"]) >= 13:
        assert data("install-cuda --dump --cuda 13.0 --arch release")["cuda"] == "13.0"


def other_ways_to_start():
    assert json.loads(dynquant("dynquant inspect packed --json", main=optimum_cli.main)) == data("inspect packed")
    command = [sys.executable, "-m", "dynquant_hf", "doctor", "--json"]
    done = subprocess.run(command, env=os.environ | {"PLUG_IN_PRIORITY": "200"}, stdout=subprocess.PIPE, check=True)
    cpu = json.loads(done.stdout)["devices"][0]
    assert cpu["backend"] == "complete" and [check["passed"] for check in cpu["self_check"]] == [True] * 6


STEPS = [help_and_errors, quantize, inspect_and_eval, bench, export, doctor, install_cuda, other_ways_to_start]
