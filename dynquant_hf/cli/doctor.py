"""`dynquant doctor`."""

import json
import os
import platform
import warnings
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn

import dynquant_hf
from dynquant_hf.cli.outcome import Outcome
from dynquant_hf.format import WIDTHS, PackedWeight, grid, stream, trellis
from dynquant_hf.kernels import native, ops, registry
from dynquant_hf.kernels.backend import Backend
from dynquant_hf.kernels.cpu import CpuBackend
from dynquant_hf.nn import QuantLinear
from dynquant_hf.reporting.table import columns

_PACKAGES = ("transformers", "peft", "accelerate", "safetensors", "triton", "optimum")
# Relative errors. A product has room for activations rounded to 8 bits, and a fit for a grid of 2**bits steps.
_DECODE_LIMIT, _PRODUCT_LIMIT, _FIT_LIMIT = 1e-5, 0.02, 2.0
# One for each kernel that a backend may choose by the number of tokens.
_TOKEN_COUNTS = (1, 12, 100, 700)
# Not a multiple of any tile, nor of the trellis encoding's transform.
_OUTPUTS, _INPUTS = 80, 352


def run(strict: bool) -> Outcome:
    versions = {"dynquant-hf": dynquant_hf.__version__, "python": platform.python_version(), "torch": torch.__version__}
    devices = [_examine(device) for device in _devices()]
    ok = not any(device["problems"] or (strict and device["slower"]) for device in devices)
    data = {
        "ok": ok,
        "versions": versions | {name: _version(name) for name in _PACKAGES},
        "platform": platform.platform(),
        "environment": {name: value for name, value in sorted(os.environ.items()) if name.startswith("DYNQUANT_")},
        "modules": {name: _stamp(f"_{name}") for name in ("cpu", "cuda")},
        "devices": devices,
    }
    return Outcome(data, _describe(data), ok)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _stamp(name: str) -> dict[str, Any]:
    module = native.load(name)
    if isinstance(module, str):
        return {"problem": module}
    return {"path": module.__file__, "abi": module.ABI, **json.loads(module.BUILD)}


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    others = [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())] if accelerator else []
    return [torch.device("cpu"), *others]


def _examine(device: torch.device) -> dict[str, Any]:
    backends = registry.backends()
    refusals = {name: registry.refusal(backend, device) for name, backend in backends.items()}
    found: dict[str, Any] = {"device": str(device), "name": "", "backend": None, "slower": False}
    found.update(self_check=[], trellis_check=[])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "dynquant_hf uses its slower")  # the report says it
            chosen = registry.resolve("auto", device)
        best = next(backend for backend in backends.values() if registry.is_meant_for(backend, device))
        found.update(backend=chosen.name, slower=chosen is not best or chosen.name == "reference")
        found.update(name=_device_name(device, chosen))
        found["self_check"] = [_check(bits, device) for bits in WIDTHS]
        taken = [bits for bits in trellis.WIDTHS if chosen.takes(trellis.layout_of(_OUTPUTS, _INPUTS, bits))]
        found["trellis_check"] = [_check_trellis(bits, device, chosen) for bits in taken]
        wrong = [
            f"Wrong numbers at {widths} bits{kind}."
            for key, kind in (("self_check", ""), ("trellis_check", " of the trellis encoding"))
            if (widths := ", ".join(str(check["bits"]) for check in found[key] if not check["passed"]))
        ]
        cure = f"Set {registry.BACKEND_VARIABLE}=reference for now, and report this output."
        problems = [" ".join([*wrong, cure])] if wrong else []
    except Exception as error:  # whatever it is, it is the diagnosis
        problems = [f"{type(error).__name__}: {error}"]
    chooser = registry.BACKEND_VARIABLE if os.environ.get(registry.BACKEND_VARIABLE) else "priority"
    passed_over = f"it can run, but another is chosen by {chooser}"
    rejected = {name: reason or passed_over for name, reason in refusals.items() if name != found["backend"]}
    return found | {"rejected": rejected, "problems": problems}


def _device_name(device: torch.device, backend: object) -> str:
    if device.type == "cpu":
        isa = f", {backend.isa}" if isinstance(backend, CpuBackend) else ""
        return f"{platform.machine()}{isa}, threads: {torch.get_num_threads()}"
    module = torch.get_device_module(device)
    name = module.get_device_name(device) if hasattr(module, "get_device_name") else device.type
    if device.type == "cuda" and not torch.version.hip:
        return "{}, sm_{}{}".format(name, *module.get_device_capability(device))
    return name


def _error(actual: Tensor, expected: Tensor) -> float | None:
    error = (actual.to(expected) - expected).norm() / expected.norm()
    return float(error) if error.isfinite() else None


@torch.no_grad()
def _check(bits: int, device: torch.device) -> dict[str, Any]:
    """Fit, decode and multiply on the device, against the format's definition on the CPU."""
    generator = torch.Generator().manual_seed(bits)
    original = torch.randn(_OUTPUTS, _INPUTS, generator=generator) / 50
    dense = nn.Linear(_INPUTS, _OUTPUTS, bias=False, device="meta")
    dense.weight = nn.Parameter(original.to(device))
    layer = QuantLinear.from_linear(dense, bits).eval()
    weight = layer.packed.to("cpu").decode(torch.arange(_OUTPUTS))
    return _judge(layer, weight, _error(weight, original), generator)


@torch.no_grad()
def _check_trellis(bits: int, device: torch.device, backend: Backend) -> dict[str, Any]:
    """The fit is one search of a few rows, judged by the stream that it gives. Any bits will do for the weight."""
    generator, layout = torch.Generator().manual_seed(bits), trellis.layout_of(_OUTPUTS, _INPUTS, bits)
    aim = 130 * torch.randn(8, 96, generator=generator)
    first = torch.full((len(aim),), stream.FIRST_WINDOWS[bits], dtype=torch.int32, device=device)
    codes = backend.search_trellis(aim.to(device), first, bits, 64).cpu() >> stream.WINDOW - bits
    fitted = stream.levels(bits, aim.device)[stream.unpack_windows(stream.pack_stream(codes, bits), bits, 64)]
    words = stream.pack_stream(torch.randint(2**bits, (_OUTPUTS, _INPUTS), generator=generator), bits)
    rows, columns = (torch.linspace(1, 2, size) for size in (_OUTPUTS, _INPUTS))
    columns[::3] *= -1
    packed = PackedWeight(layout, words, grid.encode_bfloat16(rows / 10000), grid.encode_bfloat16(columns / 2))
    layer = QuantLinear(packed.to(device)).eval()
    return _judge(layer, packed.decode(torch.arange(_OUTPUTS)), _error(fitted, aim[:, :64]), generator)


def _judge(layer: QuantLinear, weight: Tensor, fit_error: float | None, generator: torch.Generator) -> dict[str, Any]:
    bits, device = layer.layout.bits, layer.packed.device
    x = torch.randn(max(_TOKEN_COUNTS), _INPUTS, generator=generator).half()
    out = torch.cat([layer(x[:count].to(device)).float().cpu() / count**0.5 for count in _TOKEN_COUNTS])
    expected = torch.cat([x[:count].float() @ weight.T / count**0.5 for count in _TOKEN_COUNTS])
    errors = {
        "fit_error": fit_error,
        "decode_error": _error(ops.dequantize(layer.packed), weight),
        "product_error": _error(out, expected),
    }
    limits = zip(errors.values(), (_FIT_LIMIT / 2**bits, _DECODE_LIMIT, _PRODUCT_LIMIT), strict=True)
    return {"bits": bits, **errors, "passed": all(error is not None and error <= limit for error, limit in limits)}


def _describe(data: dict[str, Any]) -> str:
    def section(title: str, facts: dict[str, Any]) -> str:
        rows = [(key, " ".join(value) if isinstance(value, list) else str(value)) for key, value in facts.items()]
        return f"{title}\n{columns(rows, '  ')}"

    versions = {name: version or "not installed" for name, version in data["versions"].items()}
    parts = [section("Versions", versions | {"platform": data["platform"]} | data["environment"])]
    parts += [section(f"Compiled {name.upper()} module", stamp) for name, stamp in data["modules"].items()]
    for device in data["devices"]:
        facts = {"backend": f"{device['backend'] or 'none'}{', which is slower than the best' * device['slower']}"}
        facts |= {f"not {name}": reason for name, reason in device["rejected"].items()}
        if device["problems"]:
            facts["FAILED"] = device["problems"]
        else:
            worst = max(check["product_error"] for check in device["self_check"] + device["trellis_check"])
            facts["self-check"] = f"passed at every width; products are within {worst:.2%}"
            widths = ", ".join(str(check["bits"]) for check in device["trellis_check"])
            facts["trellis"] = f"passed at {widths} bits" if widths else "not checked; this backend does not take it"
        parts.append(section(f"Device {device['device']}" + f" ({device['name']})" * bool(device["name"]), facts))
    if any(device["problems"] for device in data["devices"]):
        return "\n\n".join([*parts, "Something is wrong: see FAILED above."])
    slower = [device["device"] for device in data["devices"] if device["slower"]]
    verdict = f"Correct, but slower than it could be on {', '.join(slower)}: see above." if slower else "All is well."
    return "\n\n".join([*parts, verdict])
