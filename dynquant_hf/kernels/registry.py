"""Which backend runs on which device."""

import os
import warnings
from functools import cache
from importlib.metadata import entry_points

import torch

from dynquant_hf.format import Layout
from dynquant_hf.kernels.backend import Backend
from dynquant_hf.kernels.cpu import CpuBackend
from dynquant_hf.kernels.cuda import CudaBackend
from dynquant_hf.kernels.triton import TritonBackend

ENTRY_POINT_GROUP = "dynquant_hf.backends"
BACKEND_VARIABLE = "DYNQUANT_BACKEND"


@cache
def backends() -> dict[str, Backend]:
    """Ours and those of installed plug-ins, best first."""
    found = [CudaBackend(), CpuBackend(), TritonBackend(), Backend()]
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            backend = entry.load()()
            if not isinstance(backend, Backend) or any(backend.name == other.name for other in found):
                raise TypeError("it must be a Backend subclass with a name of its own")
        except Exception as error:  # another package's fault must not take ours down
            warnings.warn(f"The backend plug-in {entry.value} was left out: {error!r}.", stacklevel=1)
        else:
            found.append(backend)
    return {backend.name: backend for backend in sorted(found, key=lambda backend: -backend.priority)}


def check_name(name: object) -> None:
    if name != "auto" and not (isinstance(name, str) and name in backends()):
        raise ValueError(f"backend={name!r} is not installed; use 'auto' or one of {list(backends())}.")


def is_meant_for(backend: Backend, device: torch.device) -> bool:
    return backend.device_types is None or device.type in backend.device_types


def refusal(backend: Backend, device: torch.device) -> str | None:
    """Why `backend` cannot run on `device`; None if it can."""
    if not is_meant_for(backend, device):
        return f"it runs on {' and '.join(backend.device_types or ())} devices only"
    try:
        return backend.refusal(device)
    except Exception as error:  # a broken plug-in or driver leaves the other backends usable
        return f"its own check failed with {error!r}"


def resolve(name: str, device: torch.device, layout: Layout | None = None) -> Backend:
    """The named backend, or for "auto" the one in DYNQUANT_BACKEND, or else the best that can run `layout`."""
    unfit = tuple((each.name, layout.encoding) for each in backends().values() if layout and not each.takes(layout))
    if name == "auto" and (forced := os.environ.get(BACKEND_VARIABLE)) and device.type != "meta":
        try:
            return _resolve(forced, device, unfit)
        except (ValueError, RuntimeError) as error:
            raise type(error)(f"{error} It was chosen by {BACKEND_VARIABLE}={forced}.") from None
    return _resolve(name, device, unfit)


@cache
def _resolve(name: str, device: torch.device, unfit: tuple[tuple[str, str], ...]) -> Backend:
    check_name(name)
    reasons = {each: f"it does not take this layout of the {encoding} encoding" for each, encoding in unfit}
    if name != "auto":
        if reason := reasons.get(name) or refusal(backends()[name], device):
            raise RuntimeError(f"The {name} backend cannot run on {device}: {reason}.")
        return backends()[name]
    passed_over = []
    for backend in backends().values():
        if is_meant_for(backend, device):
            if not (reason := reasons.get(backend.name) or refusal(backend, device)):
                break
            passed_over.append(f"The {backend.name} backend cannot run: {reason}.")
    if passed_over or (backend.name == "reference" and device.type != "meta"):
        cause = " ".join(passed_over) or "No kernels are installed for this kind of device."
        _warn_once(f"dynquant_hf uses its slower {backend.name} backend on {device.type}. {cause}")
    return backend


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
