"""Which backend runs on which device."""

import os
import warnings
from functools import cache
from importlib.metadata import entry_points

import torch

from dynquant_hf.kernels.backend import Backend
from dynquant_hf.kernels.cpu import CpuBackend
from dynquant_hf.kernels.cuda import CudaBackend

ENTRY_POINT_GROUP = "dynquant_hf.backends"
BACKEND_VARIABLE = "DYNQUANT_BACKEND"


@cache
def backends() -> dict[str, Backend]:
    """Ours and those of installed plug-ins, best first."""
    found = [CudaBackend(), CpuBackend(), Backend()]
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
    return backend.refusal(device)


def resolve(name: str, device: torch.device) -> Backend:
    """The named backend, or for "auto" the one in DYNQUANT_BACKEND, or else the best that can run."""
    return _resolve((os.environ.get(BACKEND_VARIABLE) or name) if name == "auto" else name, device)


@cache
def _resolve(name: str, device: torch.device) -> Backend:
    check_name(name)
    if name != "auto":
        if reason := refusal(backends()[name], device):
            raise RuntimeError(f"The {name} backend cannot run on {device}: {reason}.")
        return backends()[name]
    meant = [backend for backend in backends().values() if is_meant_for(backend, device)]
    chosen = next(backend for backend in meant if backend.refusal(device) is None)
    passed_over = [f"{backend.name}: {backend.refusal(device)}" for backend in meant[: meant.index(chosen)]]
    if passed_over or (chosen.name == "reference" and device.type != "meta"):
        reasons = "; ".join(passed_over) or "No kernels are installed for this kind of device"
        warnings.warn(f"dynquant_hf uses its slower {chosen.name} backend on {device}. {reasons}.", stacklevel=1)
    return chosen
