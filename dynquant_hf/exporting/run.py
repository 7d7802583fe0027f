"""The `export` call."""

import logging
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.data import token_sequences
from dynquant_hf.calibrate.given import USER_TOKENS
from dynquant_hf.calibrate.inputs import classified
from dynquant_hf.calibrate.isolation import at_rest
from dynquant_hf.calibrate.progress import restart_clock, say_result
from dynquant_hf.calibrate.source import Batches, Recorded, Source, UserData
from dynquant_hf.calibrate.text import LENGTH, writes_text
from dynquant_hf.checkpoint.origin import warn_of_lost_draft_head
from dynquant_hf.checkpoint.original import Base
from dynquant_hf.checkpoint.staging import staged
from dynquant_hf.exporting.refit import float_skeleton, layers_to_pack, refit
from dynquant_hf.exporting.to_gguf import GgufExport
from dynquant_hf.exporting.verdict import (
    ExportReport,
    checked_tokens,
    judge,
    own_check_text,
    predictions,
    with_own_trials,
)
from dynquant_hf.exporting.wanted import Wanted, inner_model
from dynquant_hf.format.layout import check_choice
from dynquant_hf.hf import DynQuantConfig
from dynquant_hf.interop.exporter import KEEP_FORMAT, Contents
from dynquant_hf.interop.gguf.library import Unwritable, check_installed, logits_of
from dynquant_hf.interop.portable import Inexact
from dynquant_hf.nn.surgery import unscaled
from dynquant_hf.plan.request import Request

# The most of the user's text that a portable load refines on.
_REFINED_TOKENS = 8192

logger = logging.getLogger("dynquant_hf")


def export(
    model: Any,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    bits: int | None = None,
    max_size: int | str | None = None,
    base: Base = None,
    calibration: Any = "auto",
    tokenizer: Any = None,
) -> ExportReport:
    """Write a quantized model, with any adapter merged in, for another runtime. The model is left as it is.

    Weights that the format holds exactly are written unchanged. Otherwise they are fitted again from the float
    checkpoint plus the adapter, and the report that is returned and logged gives the KL divergence of the result.

    Args:
        model: A quantized model, or a PEFT model on one.
        path: A new or empty folder for compressed-tensors, or a new file for GGUF.
        format: "compressed-tensors" for vLLM, SGLang and transformers, or "gguf" for llama.cpp and Ollama. By default
            it is GGUF if `path` ends in .gguf.
        bits: For compressed-tensors, one width for every layer; every engine runs 4 and 8. For GGUF, the size of
            that width, which is shared out by sensitivity. By default the size follows the model's.
        max_size: For GGUF, the largest size of the file, in bytes or as text such as "3.5GB".
        base: The name or folder of the float checkpoint. By default, the one that the model records. With False, or
            if that cannot be read, the packed weights are rounded a second time.
        calibration: "auto" for text that the model writes, None for weights only, or data as in `DynQuantConfig`.
        tokenizer: The tokenizer to write, and to read texts with. GGUF takes the model's own by default.

    Example:
        export(trainer.model, "served", bits=4, tokenizer=tokenizer)
        export(trainer.model, "model.gguf")
    """
    target, format = Path(path).expanduser().resolve(), choose_format(path, format)
    request = check_request(format, bits, max_size, calibration)
    inner = inner_model(model)
    restart_clock()
    with torch.no_grad(), unscaled(inner):
        wanted = Wanted(inner)
        if not wanted.packed:
            raise ValueError(
                f"This {type(inner).__name__} has no packed layer. If it comes from merge_and_unload, reload the PEFT "
                "model and export it unmerged. Load a float checkpoint with quantization_config=DynQuantConfig()."
            )
        write = _to_gguf if format == "gguf" else _to_compressed_tensors
        report = write(wanted, target, request, base, tokenizer)
    (logger.info if report.exact else say_result)(report)
    return report


def choose_format(path: str | os.PathLike[str], format: str | None) -> str:
    if format is None:
        return "gguf" if Path(path).suffix.lower() == ".gguf" else "compressed-tensors"
    check_choice("format", format, ("compressed-tensors", "gguf"))
    return format


def check_request(format: str, bits: int | None, max_size: int | str | None, calibration: Any) -> Request:
    """Raises for options that no model could meet, and for a missing optional package."""
    if max_size is not None and format != "gguf":
        raise ValueError(f"max_size={max_size!r} applies only to format='gguf'; give compressed-tensors bits instead.")
    if max_size is not None and bits is not None:
        raise ValueError(f"Give either bits={bits} or max_size={max_size!r}, not both.")
    request = DynQuantConfig(bits=bits, max_size=max_size, calibration=calibration)._request()
    if format == "gguf":
        check_installed()
        if isinstance(request.calibration, Recorded):
            folder = request.calibration.folder
            raise ValueError(f"{folder} is not a file. GGUF needs text; use 'auto', None or your data.")
    return request


def _to_compressed_tensors(wanted: Wanted, folder: Path, request: Request, base: Base, tokenizer: Any) -> ExportReport:
    def check_free() -> None:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise FileExistsError(f"{folder} is in the way; export to a new or empty folder.")

    def write(contents: Contents, draft: Path) -> int:
        warn_of_lost_draft_head(wanted.model)
        draft.mkdir()
        contents.write(draft)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        return sum(file.stat().st_size for file in draft.rglob("*") if file.is_file())

    check_free()
    if contents := _exact_contents(wanted, request.bits):
        with staged(folder, check_free) as draft:
            return ExportReport(True, write(contents, draft))
    wanted.check_readable()
    skeleton = float_skeleton(wanted)
    layers_to_pack(wanted, skeleton)  # refuses before any work
    _find_original(wanted, base)
    with staged(folder, check_free) as draft, at_rest(wanted.model):
        calibration, check = _texts(wanted.model, request.calibration, _REFINED_TOKENS, tokenizer)
        model = refit(wanted, skeleton, request.bits, calibration)
        nbytes = write(Contents(model, request.bits), draft)
        return with_own_trials(judge(wanted, check, partial(predictions, model), nbytes), model)


def _exact_contents(wanted: Wanted, bits: int | None) -> Contents | None:
    try:
        if wanted.is_wrapped:
            raise Inexact("the model has an adapter")
        return Contents(wanted.model, bits)
    except Inexact as cause:
        logger.info("compressed-tensors cannot hold the weights as they are, because %s.", cause)
        return None


def _to_gguf(wanted: Wanted, file: Path, request: Request, base: Base, tokenizer: Any) -> ExportReport:
    def check_free() -> None:
        if file.exists():
            raise FileExistsError(f"{file} is in the way; export to a new file, such as model.gguf.")

    check_free()
    wanted.check_readable()
    try:
        job = GgufExport(wanted, tokenizer, request.bits, request.max_bytes)
    except Unwritable as cause:
        raise ValueError(f"{cause} {_other_format(wanted)}") from cause.__cause__
    _find_original(wanted, base)
    with staged(file, check_free) as draft, at_rest(wanted.model):
        calibration, check = _texts(wanted.model, request.calibration, USER_TOKENS, job.tokenizer)
        if not isinstance(calibration, list | str | None):
            raise ValueError("A GGUF file holds only a text decoder, so calibration must be text, 'auto' or None.")
        job.write(draft, *job.plan([] if isinstance(calibration, str) else calibration))
        return judge(wanted, check, partial(logits_of, draft), draft.stat().st_size)


def _other_format(wanted: Wanted) -> str:
    try:
        layers_to_pack(wanted, float_skeleton(wanted))
    except ValueError:
        return KEEP_FORMAT
    return "Export the model as compressed-tensors."


def _find_original(wanted: Wanted, base: Base) -> None:
    wanted.find_original(base)
    if wanted.lack is not None and base is not False:
        if wanted.lack.can_be_named:
            remedy = "Name the checkpoint with base=, or pass"
        else:
            remedy = "Export the model and its adapter unmerged, or pass" if wanted.was_merged else "Pass"
        warnings.warn(
            f"export has no float checkpoint to read: {wanted.lack}. It works from the packed weights, which are then "
            f"rounded twice. {remedy} base=False to ask for this.",
            stacklevel=4,
        )
    elif wanted.lack is None and (twice := wanted.unpacked):
        warnings.warn(
            f"{len(twice)} layers, such as {twice[0]}, were rounded before they became float, and are now rounded "
            "twice. Where merge_and_unload did that, reload the PEFT model and export it unmerged.",
            stacklevel=4,
        )


def _texts(model: PreTrainedModel, source: Source, tokens: int, tokenizer: Any) -> tuple[Any, list[Tensor]]:
    """The `calibration` to fit with, and token ids to judge the result on, which are kept out of it."""
    match classified(source, model) if isinstance(source, UserData) else source:
        case UserData(data):
            tokenizer, judged = getattr(tokenizer, "tokenizer", tokenizer), checked_tokens(model)
            sequences = token_sequences(data, model, tokens + judged, 2 * LENGTH, tokenizer)
            count = min(len(sequences) // 4, judged * len(sequences) // sum(map(len, sequences)))
            if not writes_text(model):
                return sequences, []
            return sequences[count:], sequences[:count] or own_check_text(model)
        case Batches(batches):
            calibration: Any = iter(batches)
        case Recorded(folder):
            calibration = folder
        case other:
            calibration = other and "auto"
    return calibration, own_check_text(model)
