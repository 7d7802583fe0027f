"""The reader of each `quant_method`."""

from collections.abc import Mapping
from typing import Any

from dynquant_hf.interop import dynquant05
from dynquant_hf.interop.awq import AwqReader
from dynquant_hf.interop.gptq import GptqReader
from dynquant_hf.interop.pack_quantized import PackQuantizedReader
from dynquant_hf.interop.reader import Reader

_READERS: dict[str, type[Reader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "compressed-tensors": PackQuantizedReader,
    dynquant05.METHOD: dynquant05.DynQuant05Reader,
}


def open_reader(config: Mapping[str, Any], stored: Mapping[str, Any]) -> Reader:
    """Raises for a config that no reader takes."""
    method = config.get("quant_method")
    if method is None:  # the first GPTQ and AWQ checkpoints name none
        method = "awq" if "w_bit" in config else "gptq" if "desc_act" in config else None
    method = str(getattr(method, "value", method)).lower()
    if method not in _READERS:
        raise ValueError(
            f"The checkpoint is already quantized, with quant_method={config.get('quant_method')!r}, and dynquant-hf "
            f"converts only {', '.join(_READERS)}. Quantize the float model instead, or load this one without "
            "DynQuantConfig."
        )
    return _READERS[method](config, stored)
