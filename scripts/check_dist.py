"""Installs the project in each way that users do, outside the checkout, and runs the main job in each install.

    python scripts/check_dist.py [wheel] [sdist] [git] [--keep DIR] [--wheel FILE] [--ship]

The wheel is built from the sdist, and the git URL names the last commit. Each install gets a new environment that
borrows this one's torch and transformers. Build options, such as DYNQUANT_BUILD_CUDA=OFF, pass through.
"""

import argparse
import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from huggingface_hub.constants import HF_HOME

ROOT = Path(__file__).resolve().parents[1]
ROUTES = ("wheel", "sdist", "git")
PIP = (sys.executable, "-m", "pip", "--quiet", "--no-cache-dir")

JOB = """
import sys
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from dynquant_hf import DynQuantConfig, report
from dynquant_hf.kernels import native

for path in (native.__file__, native.sources()):
    assert str(path).startswith(sys.prefix), path
assert (native.sources() / "csrc/cuda/module.cpp").is_file()
torch.manual_seed(0)
sizes = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4)
original = LlamaForCausalLM(LlamaConfig(vocab_size=256, max_position_embeddings=32, **sizes))
original.save_pretrained("float")
model = AutoModelForCausalLM.from_pretrained("float", quantization_config=DynQuantConfig())
model.save_pretrained("packed")
again = AutoModelForCausalLM.from_pretrained("packed")
ids = torch.arange(3, 19, device=model.device)[None]
with torch.no_grad():
    logits, expected = model(ids).logits, original(ids.cpu()).logits
    assert torch.equal(logits, again(ids).logits)
assert (logits.cpu() - expected).norm() < 0.3 * expected.norm()
assert again.generate(ids, min_new_tokens=4, max_new_tokens=4).shape == (1, 20)
backends = {layer.backend for layer in report(again).layers}
assert "reference" not in backends
tuned = get_peft_model(again, LoraConfig(target_modules="all-linear")).train()
tuned(ids, labels=ids).loss.backward()
assert all(p.grad.any() for name, p in tuned.named_parameters() if "lora_B" in name)
tuned.save_pretrained("adapter")
print(f"torch {torch.__version__}, backend {', '.join(backends)}")
"""
UNAWARE = "from transformers import AutoModelForCausalLM; AutoModelForCausalLM.from_pretrained('by-command')"


def run(*command: object, cwd: Path) -> str:
    hidden = ("DYNQUANT_NATIVE_PATH", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment["HF_HOME"] = HF_HOME  # or it would move with the next line, and models would be downloaded again
    environment["XDG_CACHE_HOME"] = str(cwd / "cache")  # hides a module built by install-cuda
    words = list(map(str, command))
    result = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout.strip()


def check(requirement: object, folder: Path, ship: bool) -> str:
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", vars={"base": str(folder)})
    # A path in a .pth file lends packages, but not the .pth files among them that may point at the checkout.
    Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python, command = folder / "bin/python", folder / "bin/dynquant"
    run(*PIP, "--python", python, "install", "--no-deps", "--ignore-installed", requirement, cwd=folder)
    modules = json.loads(run(command, "doctor", "--json", cwd=folder))["modules"]
    own = [name for name, stamp in modules.items() if stamp.get("path", "").startswith(str(folder))]
    if "cpu" not in own:
        sys.exit(f"The install has no CPU module of its own: {modules}")
    if not Path(packages, "optimum/commands/register/dynquant_hf.py").is_file():
        sys.exit("The install lacks the optimum-cli command.")
    result = run(python, "-c", JOB, cwd=folder)
    run(command, "quantize", "float", "-o", "by-command", "--bits", "4", "--calibration", "none", cwd=folder)
    run(command, "run", "--", python, "-c", UNAWARE, cwd=folder)
    run(command, "merge", "adapter", "-o", "merged", "--calibration", "none", cwd=folder)
    if ship:
        result += "\n" + run(python, ROOT / "scripts/check_shipping.py", "shipped", cwd=folder)
    return f"modules {', '.join(own)}; {result}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("routes", nargs="*", help=f"some of {', '.join(ROUTES)}; all by default")
    parser.add_argument("--keep", type=Path, help="copy the sdist and the wheel into this folder")
    parser.add_argument("--wheel", type=Path, help="build nothing, and check this wheel under this torch")
    parser.add_argument("--ship", action="store_true", help="also run check_shipping.py, which downloads a model")
    arguments = parser.parse_args()
    if unknown := set(arguments.routes) - set(ROUTES):
        parser.error(f"unknown routes {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        if arguments.wheel:
            print(f"{arguments.wheel.name}: {check(arguments.wheel.resolve(), scratch / 'given', arguments.ship)}")
            return
        run(sys.executable, "-m", "build", "--sdist", "--outdir", "dist", ROOT, cwd=scratch)
        (sdist,) = scratch.glob("dist/*.tar.gz")
        for route in arguments.routes or ROUTES:
            requirement: object = f"git+{ROOT.as_uri()}" if route == "git" else sdist
            if route == "wheel":
                run(*PIP, "wheel", "--no-deps", "--wheel-dir", "dist", sdist, cwd=scratch)
                (requirement,) = scratch.glob("dist/*.whl")
            print(f"{route}: {check(requirement, scratch / route, arguments.ship)}", flush=True)
        if arguments.keep:
            shutil.copytree(scratch / "dist", arguments.keep, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
