"""`dynquant export`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import peft
import torch

from dynquant_hf.checkpoint.folders import fetch
from dynquant_hf.checkpoint.origin import origin_of
from dynquant_hf.checkpoint.staging import staged
from dynquant_hf.cli.merge import _follow_tokenizer
from dynquant_hf.cli.models import load_preprocessor, load_quantized, parse_device
from dynquant_hf.cli.outcome import Outcome, output_folder
from dynquant_hf.exporting.run import check_request, choose_format, export
from dynquant_hf.nn.surgery import packed_modules

# The class of PEFT that opens an adapter for each task. Without a task, the adapter names its model's class.
_OPENERS = {
    "CAUSAL_LM": peft.AutoPeftModelForCausalLM,
    "SEQ_2_SEQ_LM": peft.AutoPeftModelForSeq2SeqLM,
    "SEQ_CLS": peft.AutoPeftModelForSequenceClassification,
    "TOKEN_CLS": peft.AutoPeftModelForTokenClassification,
    "QUESTION_ANS": peft.AutoPeftModelForQuestionAnswering,
    "FEATURE_EXTRACTION": peft.AutoPeftModelForFeatureExtraction,
}


def run(
    model: str,
    output: Path,
    format: str | None,
    bits: int | None,
    max_size: str | None,
    base: str | None,
    calibration: str,
    device: str,
    trust_remote_code: bool,
    overwrite: bool,
) -> Outcome:
    format, data = choose_format(output, format), None if calibration.lower() == "none" else calibration
    check_request(format, bits, max_size, data)  # before the load
    place, remote = parse_device(device), {"trust_remote_code": trust_remote_code}
    with _output_file(output, overwrite) if format == "gguf" else output_folder(output, model, overwrite) as path:
        if _is_adapter(model):
            loaded, preprocessor = _open_adapter(model, place, remote)
        else:
            loaded, preprocessor = load_quantized(model, **remote).to(place), load_preprocessor(model, **remote)
        original = False if base and base.lower() == "none" else base
        report = export(
            loaded, path, format, bits=bits, max_size=max_size, base=original, calibration=data, tokenizer=preprocessor
        )
    return Outcome({"output": str(output), "format": format, **asdict(report)}, f"Saved {output} as {format}.")


def _is_adapter(name: str) -> bool:
    try:
        return fetch(name, "adapter_config.json", {}) is not None
    except (OSError, ValueError):  # loading it as a model says why it cannot be read
        return False


def _open_adapter(name: str, device: torch.device, remote: dict[str, Any]) -> tuple[Any, Any]:
    """The adapter on the base that it was trained on, and its tokenizer or processor, or else the base's."""
    settings = peft.PeftConfig.from_pretrained(name)
    opener = _OPENERS.get(settings.task_type, peft.AutoPeftModel)
    model = opener.from_pretrained(name, device_map={"": device}, **remote)
    if not packed_modules(model):
        raise ValueError(
            f"{name} does not record a base that was packed by dynquant-hf. Run `dynquant merge {name} --model BASE -o "
            "DIR` with the saved model that it was trained on, and export DIR."
        )
    origin = origin_of(model.get_base_model())
    preprocessor = load_preprocessor(name, **remote) or load_preprocessor(origin.name, **origin.download, **remote)
    tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
    _follow_tokenizer(model.get_base_model(), tokenizer, fetch(name, "generation_config.json", {}))
    return model, preprocessor


@contextmanager
def _output_file(output: Path, overwrite: bool) -> Iterator[Path]:
    output = output.expanduser().resolve()

    def check() -> None:
        if output.is_dir():
            raise FileExistsError(
                f"{output} is a folder; give -o a file, such as {os.path.join(output, 'model.gguf')}."
            )
        if output.exists():
            with open(output, "rb") as file:
                if file.read(4) != b"GGUF":
                    raise FileExistsError(
                        f"{output} is not a GGUF file, so even --overwrite leaves it; give -o another."
                    )
            if not overwrite:
                raise FileExistsError(f"{output} already holds a model; pass --overwrite to replace it.")

    with staged(output, check) as file:
        yield file
