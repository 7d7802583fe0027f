"""KL divergence against bits per weight, for us and for the peers that are installed. See docs/accuracy.md.

    python benchmarks/accuracy.py wiki.test.raw --plot docs/accuracy.png
    python benchmarks/accuracy.py argparse.py --model openai-community/gpt2 --only default:4.5 NF4

With `--results`, each score is saved as it comes, and a later run measures only those that are missing.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from dynquant_hf import DynQuantConfig, report
from dynquant_hf.format import Layout
from dynquant_hf.plan import planner
from dynquant_hf.plan.select import select

CHARACTERS, WINDOWS, WINDOW, STRIDE = 400_000, 8, 384, 10_000
PEER_GROUP = 64
CURVE = (2.5, 3.0, 3.5, 4.25, 4.5, 5.0, 6.0)


def load(name: str, **kwargs: Any) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map="cpu", **kwargs)


def ours(name: str, bits: float, **options: Any) -> tuple[PreTrainedModel, float]:
    model = load(name, quantization_config=DynQuantConfig(target_bits=bits, **options))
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

    with patch.object(planner, "choose_layouts", deal):
        return ours(name, bits)


def peer(round_trip: Callable[[Tensor, int], Tensor], name: str, bits: float) -> tuple[PreTrainedModel, float]:
    """The layers that we would pack, through a peer's own code. Its 32 bits for each group of 64 are counted."""
    model = load(name)
    for target in select(model, None, (), embeddings=False).targets:
        for matrix in target.arrange(model.get_parameter(target.key).data):
            matrix.copy_(round_trip(matrix.contiguous(), int(bits)))
    return model, bits


def nf4(weight: Tensor, _: int) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, blocksize=PEER_GROUP, quant_type="nf4")).view_as(weight)


def hqq(weight: Tensor, width: int) -> Tensor:
    from hqq.core.quantize import Quantizer

    options = {"group_size": PEER_GROUP, "axis": 1, "round_zero": width == 4, "bitpack": False, "device": "cpu"}
    codes, meta = Quantizer.quantize(weight, nbits=width, optimize=True, **options)
    return Quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32})


def sinq(weight: Tensor, width: int) -> Tensor:
    from sinq.quantizer import Quantizer

    options = {"group_size": PEER_GROUP, "axis": 1, "round_zero": width == 4, "device": "cpu"}
    return Quantizer.dequantize(*Quantizer.quantize(weight, None, width, compute_dtype=torch.float32, **options))


@dataclass(frozen=True)
class Method:
    label: str
    build: Callable[[str, float], tuple[PreTrainedModel, float]]
    sizes: tuple[float, ...]
    style: str  # a matplotlib format
    needs: str = "dynquant_hf"


METHODS = {
    "best": Method('effort="best"', partial(ours, effort="best"), (3.5, 4.25), "C2*-"),
    "default": Method("default", ours, CURVE, "C0o-"),
    "none": Method("calibration=None", partial(ours, calibration=None), CURVE, "C9s-"),
    "portable": Method("portable=True", partial(ours, portable=True), (4.31,), "C4D"),
    "shuffled": Method("default, widths shuffled", shuffled, (3.5, 4.5), "C7x:"),
    "NF4": Method("bitsandbytes NF4", partial(peer, nf4), (4.5,), "C3^", "bitsandbytes"),
    "HQQ": Method("HQQ", partial(peer, hqq), (3.5, 4.5), "C1v--", "hqq"),
    "SINQ": Method("SINQ", partial(peer, sinq), (3.5, 4.5), "C5P--", "sinq"),
}


def read_windows(name: str, path: Path) -> list[Tensor]:
    """Windows start every `STRIDE` tokens, or closer together in a text too short for that."""
    text = path.read_text(encoding="utf-8")[:CHARACTERS]
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    stride = min(STRIDE, ids.shape[1] // WINDOWS)
    if stride < WINDOW:
        raise SystemExit(f"{path} has {ids.shape[1]} tokens; {WINDOWS * WINDOW} are needed.")
    return [ids[:, start : start + WINDOW] for start in range(0, WINDOWS * stride, stride)]


def predict(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return model(ids, use_cache=False).logits[0].log_softmax(-1)


def divergence(model: PreTrainedModel, windows: list[Tensor], wanted: list[Tensor]) -> float:
    kl = partial(torch.nn.functional.kl_div, reduction="batchmean", log_target=True)
    return sum(float(kl(predict(model, ids), each)) for ids, each in zip(windows, wanted, strict=True)) / WINDOWS


def plot(curves: dict[str, list[list[float]]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    for key, points in curves.items():
        axes.plot(*zip(*points, strict=True), METHODS[key].style, label=METHODS[key].label, markersize=7)
    axes.set(title=title, xlabel="Stored bits per weight", yscale="log")
    axes.set_ylabel("KL divergence from the original (lower is better)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(which="both", alpha=0.2)
    axes.legend(framealpha=1)
    figure.savefig(path)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", default=[*METHODS], metavar="METHOD[:BITS]", help=", ".join(METHODS))
    parser.add_argument("--results", type=Path, help="a JSON file of scores to extend")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if unknown := {entry.partition(":")[0] for entry in args.only} - METHODS.keys():
        parser.error(f"unknown methods {sorted(unknown)}")
    disable_progress_bar()
    saved = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    windows, wanted, curves = read_windows(args.model, args.text), None, defaultdict(list)
    print("| Method | Bits | KL |\n|---|--:|--:|")
    for key, _, size in (entry.partition(":") for entry in args.only):
        method = METHODS[key]
        if not find_spec(method.needs):
            print(f"| {method.label} | | not installed |")
            continue
        for bits in [float(size)] if size else method.sizes:
            if (entry := f"{args.model} {args.text.name} {key}:{bits}") not in saved:
                wanted = wanted or list(map(partial(predict, load(args.model)), windows))
                model, used = method.build(args.model, bits)
                saved[entry] = [used, divergence(model, windows, wanted)]
                if args.results:
                    args.results.write_text(json.dumps(saved, indent=1))
            curves[key].append(saved[entry])
            print(f"| {method.label} | {saved[entry][0]:.3f} | {saved[entry][1]:.4f} |", flush=True)
    if args.plot:
        plot(curves, f"{args.model.rpartition('/')[2]} on {args.text.name}", args.plot)


if __name__ == "__main__":
    main()
