"""The two optional packages: `gguf` writes the container, and llama-cpp-python brings llama.cpp itself."""

import ctypes
import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, redirect_stderr
from ctypes.util import find_library
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

# How many weights one thread quantizes at a time. Ctrl-C takes effect between these.
_SLAB = 2**19


class Unwritable(ValueError):
    """GGUF cannot hold the model or its tokenizer. The caller adds which format can."""


def require(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(
            f"A GGUF export needs gguf and llama-cpp-python ({error}). Run: pip install 'dynquant-hf[gguf]'"
        ) from None


@cache
def _quantize_chunk() -> Any:
    """llama-cpp-python ships ggml's quantizer, but binds only the function that converts a whole float file."""
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(require("llama_cpp").__file__).with_name("lib"))
    files = (file for file in sorted(folder.glob("*ggml-base.*")) if file.suffix in (".so", ".dylib", ".dll"))
    if (library := next(files, None) or find_library("ggml-base")) is None:
        raise ImportError(f"llama-cpp-python has no ggml-base library in {folder}; install it again with pip.")
    function = ctypes.CDLL(str(library)).ggml_quantize_chunk
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    function.argtypes, function.restype = [ctypes.c_int, pointer, pointer, size, size, size, pointer], ctypes.c_size_t
    return function


def check_installed() -> None:
    require("gguf")
    _quantize_chunk()


def type_code(kind: str) -> Any:
    return require("gguf").GGMLQuantizationType[kind]


def block_of(kind: str) -> tuple[int, int]:
    """How many weights a block of this type holds, and in how many bytes."""
    return require("gguf").GGML_QUANT_SIZES[type_code(kind)]


def quantize(rows: Tensor, kind: str, importance: Tensor | None) -> np.ndarray:
    """The bytes `[N, B]` of finite `rows [N, K]`, fitted with their squared errors weighed by `importance [K]`."""
    (weights, size), (count, columns), code = block_of(kind), rows.shape, int(type_code(kind))
    if columns % weights or (importance is not None and importance.shape != (columns,)):
        raise ValueError(f"rows of {columns} weights cannot be stored as {kind}.")
    result, step = np.empty((count, columns // weights * size), np.uint8), max(1, _SLAB // columns)
    mass = None if importance is None else importance.to("cpu", torch.float32).contiguous()

    def fit(start: int) -> None:
        slab = rows[start : start + step].detach().to("cpu", torch.float32).contiguous()
        if not slab.isfinite().all():
            raise ValueError("the weight holds NaN or infinity.")
        target, weighing = result[start:].ctypes.data, None if mass is None else mass.data_ptr()
        _quantize_chunk()(code, slab.data_ptr(), target, 0, len(slab), columns, weighing)

    if count <= step:
        fit(0)
    else:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fit, range(0, count, step)))
    return result


def dequantize(stored: np.ndarray, kind: str) -> Tensor:
    return torch.from_numpy(require("gguf").dequantize(stored, type_code(kind)))


@contextmanager
def opened(path: Path, **options: Any) -> Iterator[Any]:
    """The file in llama.cpp, on the CPU."""
    threads = torch.get_num_threads()
    options = {"n_threads": threads, "n_threads_batch": threads, "verbose": False} | options
    try:
        with redirect_stderr(io.StringIO()) as log:  # it prints remarks even when it is not verbose
            engine = require("llama_cpp").Llama(str(path), **options)
    except ValueError as error:
        raise RuntimeError(f"llama.cpp cannot load what was written ({error}): {log.getvalue()[-500:]}") from None
    with closing(engine):
        yield engine


def logits_of(path: Path, ids: Tensor) -> Tensor:
    """What llama.cpp predicts from the file for token ids `[B, T]`."""
    found = []
    with opened(path, n_ctx=ids.shape[1], logits_all=True) as engine:
        for row in ids.tolist():
            engine.reset()
            engine.eval(row)
            found.append(torch.tensor(engine.scores[: len(row)]))
    return torch.stack(found)
