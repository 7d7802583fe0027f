"""`dynquant bench`: wall-clock times of eager calls, as `generate` makes them."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.cli.models import load_model, parse_device
from dynquant_hf.cli.outcome import Outcome
from dynquant_hf.format import WIDTHS
from dynquant_hf.nn import PackedModule, QuantLinear
from dynquant_hf.reporting.table import columns

# One weight used again and again would be read from the cache, which a model's weights never are.
_CYCLE_BYTES = 128 * 10**6
_MOST_COPIES = 32


@torch.no_grad()
def run(
    model: str | None,
    tokens: list[int] | None,
    new_tokens: int,
    bits: list[int] | None,
    features: int,
    device: str | None,
    dtype: str,
    trust_remote_code: bool,
) -> Outcome:
    if model is None:
        return _time_layers(bits or list(WIDTHS), features, tokens or [1, 16, 256], parse_device(device), dtype)
    if bits:
        raise ValueError("--bits is for single layers; a model is timed as it was saved.")
    loaded = load_model(model, device, dtype, trust_remote_code=trust_remote_code)
    return _time_model(loaded, tokens or [256], new_tokens)


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """The median of three runs, after one to warm up."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _time_layers(widths: list[int], features: int, counts: list[int], device: torch.device, dtype: str) -> Outcome:
    # Most CPUs multiply 16-bit floats slowly, which would flatter the packed layers.
    dtype = ("float32" if device.type == "cpu" else "bfloat16") if dtype == "auto" else dtype
    dense = nn.Linear(features, features, bias=False, device=device, dtype=getattr(torch, dtype))
    inputs = [dense.weight.new_empty(count, features).normal_() for count in counts]
    packed = {f"{bits}-bit": QuantLinear.from_linear(dense, bits) for bits in widths}
    times = {name: _layer_times(layer, inputs) for name, layer in {dtype: dense, **packed}.items()}
    backend = next(iter(packed.values())).backend
    rows = [["Layer", *(f"{count} token{'s' * (count > 1)}" for count in counts)]]
    for name, own in times.items():
        rows.append([name, *(f"{us:,.0f} ({base / us:.2f}x)" for us, base in zip(own, times[dtype], strict=True))])
    title = f"Microseconds a call (speed over {dtype}): {features} x {features} on {device}, {backend} backend"
    data = {"device": str(device), "backend": backend, "features": features, "tokens": counts, "microseconds": times}
    return Outcome(data, f"{title}\n{columns(rows)}")


def _layer_times(layer: nn.Module, inputs: list[Tensor]) -> list[float]:
    count = min(_MOST_COPIES, -(-_CYCLE_BYTES // sum(tensor.nbytes for tensor in layer.parameters())))
    layers = [copy.deepcopy(layer).eval() for _ in range(count)]

    def cycle(x: Tensor) -> None:
        for each in layers:
            each(x)

    return [_seconds(partial(cycle, x), x.device) / count * 1e6 for x in inputs]


def _time_model(model: Any, prompts: list[int], new_tokens: int) -> Outcome:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"bench times causal language models, and {type(model).__name__} is not one.")
    config = model.config.get_text_config()
    if max(prompts) + new_tokens > (limit := getattr(config, "max_position_embeddings", None) or torch.inf):
        raise ValueError(f"The model takes {limit} tokens at most; lower --tokens or --new-tokens.")

    def generate(ids: Tensor, count: int) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths)

    runs, rows = [], [("Prompt", "Prefill, tokens/s", "Decode, tokens/s")]
    for length in prompts:
        ids = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0)).to(model.device)
        first, whole = (_seconds(partial(generate, ids, count), model.device) for count in (1, new_tokens))
        # Noise can put the longer run ahead when there are very few new tokens.
        prefill, decode = length / first, (new_tokens - 1) / (whole - first) if whole > first else new_tokens / whole
        runs.append({"prompt_tokens": length, "prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode})
        rows.append((str(length), f"{prefill:,.1f}", f"{decode:,.1f}"))
    backends = sorted({module.backend for module in model.modules() if isinstance(module, PackedModule)})
    kind = f"{' and '.join(backends)} backend" if backends else "no packed layers"
    data = {"device": str(model.device), "backends": backends, "new_tokens": new_tokens, "runs": runs}
    return Outcome(data, f"Eager generation at batch 1 on {model.device}, {kind}\n{columns(rows)}")
