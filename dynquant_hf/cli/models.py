"""Loading any model by name, with the class that it was saved from."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.utils import disable_progress_bars
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from dynquant_hf.checkpoint.folders import PREPROCESSOR_FILES, TOKENIZER_FILES, fetch, naming_damaged
from dynquant_hf.hf.foreign import READABLE

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def parse_device(name: str | None) -> torch.device:
    """The named device, which must exist, or else the best one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    present = ["cpu", *(f"{accelerator.type}:{index}" for index in range(count) if accelerator)]
    wanted = present[min(1, count)] if name in (None, "auto") else name
    if found := next((each for each in present if each in (wanted, f"{wanted}:0")), None):
        return torch.device(found)
    raise ValueError(f"--device {name} is not available; torch sees {', '.join(present)}.")


def read_config(name: str, **hub: Any) -> PreTrainedConfig:
    looks_local = os.path.exists(name) or name.startswith((".", "/", "~")) or name.count("/") > 1
    if looks_local and not Path(name, "config.json").is_file():
        raise FileNotFoundError(f"{name} is not a model's folder: it has no config.json.")
    try:
        return AutoConfig.from_pretrained(name, **hub)
    except OSError as error:
        if looks_local:
            raise
        raise OSError(f"There is no folder {name}, and reading it from the Hub failed: {error}") from None


def load_model(
    name: str,
    device: str | None,
    dtype: str = "auto",
    quantization_config: Any = None,
    model_class: Any = None,
    **hub: Any,
) -> PreTrainedModel:
    if not sys.stderr.isatty():  # a log would keep every frame of a bar, but transformers' switch would hide our lines
        transformers.utils.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        disable_progress_bars()
    options = {"dtype": dtype, "device_map": device if device == "auto" else {"": parse_device(device)}}
    if quantization_config is not None:
        options["quantization_config"] = quantization_config
    model_class = model_class or _model_class(name, read_config(name, **hub), hub)
    return model_class.from_pretrained(name, **options, **hub)


def load_quantized(name: str, **hub: Any) -> PreTrainedModel:
    """On the CPU. A float model is refused before its weights are read."""
    saved = getattr(read_config(name, **hub), "quantization_config", None) or {}
    if (method := saved.get("quant_method")) != "dynquant_hf":
        state = f"was quantized by {method}" if method else "is not quantized"
        if method and str(method).lower() not in READABLE:
            raise ValueError(
                f"{name} {state}, which dynquant-hf cannot read; run `dynquant quantize` on the float model."
            )
        raise ValueError(f"{name} {state}; run `dynquant quantize {shlex.quote(name)} -o DIR` first.")
    return load_model(name, "cpu", **hub)


def _model_class(name: str, config: PreTrainedConfig, hub: dict[str, Any]) -> Any:
    """Guessing a class from the model type would drop a classifier's head, or add a random one."""
    architecture = (config.architectures or [""])[0]
    remote = getattr(config, "auto_map", None) or {}
    autos = [auto for auto, target in remote.items() if str(target).endswith(f".{architecture}")]
    for candidate in (*(autos if hub.get("trust_remote_code") else ()), architecture):
        if hasattr(transformers, candidate):
            return getattr(transformers, candidate)
    cure = "pass --trust-remote-code if you trust it" if autos else "upgrade transformers, or load it from Python"
    raise ValueError(f"{name} has architectures={config.architectures}, which transformers does not know; {cure}.")


def load_preprocessor(name: str, **hub: Any) -> Any:
    """The model's processor, or else its tokenizer; None if it comes with neither."""
    for auto, files in ((AutoProcessor, _PROCESSOR_FILES), (AutoTokenizer, TOKENIZER_FILES)):
        if any(fetch(name, file, hub) for file in files):
            with naming_damaged(name, hub, PREPROCESSOR_FILES):
                return auto.from_pretrained(name, **hub)
    return None
