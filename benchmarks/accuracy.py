"""KL divergence against bits per weight, for us and for the peers that are installed. See docs/accuracy.md.

    python benchmarks/accuracy.py wiki.test.raw --calibration wiki.valid.raw --plot docs/accuracy.png
    python benchmarks/accuracy.py argparse.py --model openai-community/gpt2 --only sizes:4.5 NF4

With `--results`, each score is saved as it comes, and a later run measures only those that are missing.
A saved score is used again only with the same code, library versions and texts.
"""

import argparse
import hashlib
import json
import random
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import accuracy_peers as peers
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

import dynquant_hf
from dynquant_hf import DynQuantConfig, report
from dynquant_hf.format import Layout
from dynquant_hf.plan import planner

CHARACTERS, WINDOWS, WINDOW, STRIDE = 400_000, 8, 384, 10_000
CURVE = (2.5, 3.0, 3.5, 4.25, 4.5, 5.0, 6.0)
TRELLIS_CURVE = (2.5, 3.0, 3.5, 4.25)
#: Our models and the original use a GPU if there is one. The peers always run on the CPU.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEFAULT_BITS = DynQuantConfig().target_bits


def load(name: str, device: str = "cpu", **kwargs: Any) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map=device, **kwargs)


def ours(name: str, bits: float, **options: Any) -> tuple[PreTrainedModel, float]:
    model = load(name, DEVICE, quantization_config=DynQuantConfig(target_bits=bits, **options))
    return model, report(model).bits_per_weight


def shuffled(name: str, bits: float) -> tuple[PreTrainedModel, float]:
    """The default, with its widths and group sizes dealt out at random among layers of one shape."""
    choose = planner.choose_layouts

    def deal(*args: Any) -> dict[str, Layout]:
        layouts, alike, draw = choose(*args), defaultdict(list), random.Random(0)
        for layer, layout in layouts.items():
            alike[layout.experts, layout.out_features, layout.in_features].append(layer)
        return {
            layer: layouts[other]
            for layers in alike.values()
            for layer, other in zip(layers, draw.sample(layers, len(layers)), strict=True)
        }

    with patch.object(planner, "choose_layouts", deal), patch.dict("os.environ", DYNQUANT_CACHE="0"):
        return ours(name, bits)


def peer(quantize: Callable[..., float], name: str, bits: float, **options: Any) -> tuple[PreTrainedModel, float]:
    """`bits` is the peer's nominal size, whose whole part is the width of its codes."""
    model = load(name)
    return model, quantize(model, int(bits), **options)


def by_matrix(round_trip: peers.RoundTrip) -> Callable[..., tuple[PreTrainedModel, float]]:
    return partial(peer, partial(peers.each_matrix, round_trip))


def llama_cpp(kind: str) -> Callable[..., tuple[PreTrainedModel, float]]:
    return partial(peer, lambda model, _: peers.llama_cpp(model, kind))


@dataclass(frozen=True)
class Method:
    label: str
    build: Callable[..., tuple[PreTrainedModel, float]]
    sizes: tuple[float, ...]
    style: str  # a matplotlib format
    needs: str = "dynquant_hf"
    program: str | None = None
    calibrated: bool = False


GGUF: dict[str, Any] = {"needs": "gguf", "program": "llama-quantize"}
METHODS = {
    "default": Method("DynQuantConfig()", ours, (DEFAULT_BITS,), "ko"),
    "sizes": Method("target_bits=...", ours, CURVE, "C0.-"),
    "best": Method('effort="best"', partial(ours, effort="best"), (3.5, 4.25), "C2*-"),
    "trellis": Method('encoding="trellis"', partial(ours, encoding="trellis"), TRELLIS_CURVE, "C3o-"),
    "trellis-best": Method(
        'encoding="trellis", effort="best"', partial(ours, encoding="trellis", effort="best"), TRELLIS_CURVE, "C5*-"
    ),
    "none": Method("calibration=None", partial(ours, calibration=None), CURVE, "C9s-"),
    "portable": Method("portable=True", partial(ours, portable=True), (4.31,), "C4D"),
    "shuffled": Method("widths shuffled", shuffled, (3.5, 4.5), "C7x:"),
    "GPTQ": Method("GPTQ, calibrated", partial(peer, peers.gptq), (4.31,), "C6X", "llmcompressor", calibrated=True),
    "Q4_0": Method("llama.cpp Q4_0", llama_cpp("Q4_0"), (4.5,), "C8<", **GGUF),
    "Q4_K_M": Method("llama.cpp Q4_K_M", llama_cpp("Q4_K_M"), (4.5,), "C8>", **GGUF),
    "NF4": Method("bitsandbytes NF4", by_matrix(peers.nf4), (4.5,), "k^", "bitsandbytes"),
    "NF4-double": Method(
        "NF4, double quantization", by_matrix(partial(peers.nf4, double=True)), (4.13,), "kd", "bitsandbytes"
    ),
    "HQQ": Method("HQQ", by_matrix(peers.hqq), (3.5, 4.5), "C1v--", "hqq"),
    "SINQ": Method("SINQ", by_matrix(peers.sinq), (3.5, 4.5), "C4P--", "sinq"),
}


def code_version(method: Method, texts: list[Path]) -> str:
    """A digest of what a score depends on: our sources, this benchmark, the libraries, the peer and the texts."""
    package = Path(dynquant_hf.__file__).parent
    files = [*package.rglob("*.py"), *(package.parent / "csrc").rglob("*.*"), Path(__file__), Path(peers.__file__)]
    programs = [Path(shutil.which(method.program) or "")] if method.program else []
    digest = hashlib.sha256(" ".join(map(version, ("torch", "transformers", method.needs))).encode())
    for path in (*sorted(files), *programs, *texts):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def read_windows(name: str, path: Path) -> list[Tensor]:
    """Windows start every `STRIDE` tokens, or closer together in a text too short for that."""
    text = path.read_text(encoding="utf-8")[:CHARACTERS]
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    stride = min(STRIDE, ids.shape[1] // WINDOWS)
    if stride < WINDOW:
        raise SystemExit(f"{path} has {ids.shape[1]} tokens; {WINDOWS * WINDOW} are needed.")
    return [ids[:, start : start + WINDOW] for start in range(0, WINDOWS * stride, stride)]


def predict(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return model(ids.to(model.device), use_cache=False).logits[0].log_softmax(-1).cpu()


def divergence(model: PreTrainedModel, windows: list[Tensor], wanted: list[Tensor]) -> float:
    kl = partial(torch.nn.functional.kl_div, reduction="batchmean", log_target=True)
    return sum(float(kl(predict(model, ids), each)) for ids, each in zip(windows, wanted, strict=True)) / WINDOWS


def plot(curves: dict[str, list[list[float]]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    for key, points in curves.items():
        axes.plot(*zip(*points, strict=True), METHODS[key].style, label=METHODS[key].label, markersize=7)
    for line in axes.lines:
        line.set_zorder(3 if line.get_label() == METHODS["default"].label else 2)
    axes.set(title=title, xlabel="Stored bits per weight", yscale="log")
    axes.set_ylabel("KL divergence from the original (lower is better)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(which="both", alpha=0.2)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", default=[*METHODS], metavar="METHOD[:BITS]", help=", ".join(METHODS))
    parser.add_argument("--calibration", type=Path, help="another text, for the peers that need one")
    parser.add_argument("--results", type=Path, help="a JSON file of scores to extend")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if unknown := {entry.partition(":")[0] for entry in args.only} - METHODS.keys():
        parser.error(f"unknown methods {sorted(unknown)}")
    if args.calibration and args.calibration.read_bytes() == args.text.read_bytes():
        parser.error("--calibration must not be the text that is scored")
    disable_progress_bar()
    saved = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    windows, wanted, curves = read_windows(args.model, args.text), None, defaultdict(list)
    print("| Method | Bits | KL |\n|---|--:|--:|")
    for key, _, size in (entry.partition(":") for entry in args.only):
        method = METHODS[key]
        if not find_spec(method.needs) or (method.program and not shutil.which(method.program)):
            print(f"| {method.label} | | not installed |")
            continue
        if method.calibrated and not args.calibration:
            print(f"| {method.label} | | needs --calibration |")
            continue
        options = {"text": args.calibration} if method.calibrated else {}
        code = code_version(method, [args.text, *options.values()])
        for bits in [float(size)] if size else method.sizes:
            if (entry := f"{args.model} {args.text.name} {key}:{bits} {code}") not in saved:
                wanted = wanted or list(map(partial(predict, load(args.model, DEVICE)), windows))
                model, used = method.build(args.model, bits, **options)
                saved[entry] = [used, divergence(model, windows, wanted)]
                if args.results:
                    args.results.write_text(json.dumps(saved, indent=1))
            curves[key].append(saved[entry])
            print(f"| {method.label} | {saved[entry][0]:.3f} | {saved[entry][1]:.4f} |", flush=True)
    if args.plot:
        plot(curves, f"{args.model.rpartition('/')[2]} on {args.text.name}", args.plot)


if __name__ == "__main__":
    main()
