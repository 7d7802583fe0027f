"""Other quantizers for `accuracy.py`. Each runs its own code on the layers that we would pack.

A peer changes the weights of a float model in place, and returns the bits that it would store for each of them.
"""

import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from dynquant_hf.plan.select import Target, select

GROUP = 64
CALIBRATION_WINDOWS, CALIBRATION_WINDOW = 32, 512

#: From a matrix and a width, the matrix after quantizing and the bits stored for all of it.
RoundTrip = Callable[[Tensor, int], tuple[Tensor, float]]


def targets(model: PreTrainedModel) -> list[Target]:
    return list(select(model, None, (), embeddings=False).targets)


def each_matrix(round_trip: RoundTrip, model: PreTrainedModel, width: int) -> float:
    stored, weights = 0.0, 0
    for target in targets(model):
        for matrix in target.arrange(model.get_parameter(target.key).data):
            rounded, bits = round_trip(matrix.contiguous(), width)
            matrix.copy_(rounded)
            stored, weights = stored + bits, weights + matrix.numel()
    return stored / weights


def nf4(weight: Tensor, _: int, double: bool = False) -> tuple[Tensor, float]:
    """The codes and the scales are counted, but not the fixed tables of levels."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(weight, blocksize=GROUP, quant_type="nf4", compress_statistics=double)
    stored = [codes, state.absmax, *([state.state2.absmax, state.offset] if double else [])]
    return dequantize_4bit(codes, state).view_as(weight), 8 * sum(tensor.nbytes for tensor in stored)


def hqq(weight: Tensor, width: int) -> tuple[Tensor, float]:
    from hqq.core.quantize import Quantizer

    options = {"group_size": GROUP, "axis": 1, "round_zero": width == 4, "bitpack": False, "device": "cpu"}
    codes, meta = Quantizer.quantize(weight, nbits=width, optimize=True, **options)
    return Quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32}), weight.numel() * (width + 32 / GROUP)


def sinq(weight: Tensor, width: int) -> tuple[Tensor, float]:
    from sinq.quantizer import Quantizer

    options = {"group_size": GROUP, "axis": 1, "round_zero": width == 4, "device": "cpu"}
    quantized = Quantizer.quantize(weight, None, width, compute_dtype=torch.float32, **options)
    return Quantizer.dequantize(*quantized), weight.numel() * (width + 32 / GROUP)


def llama_cpp(model: PreTrainedModel, kind: str) -> float:
    """Runs `llama-quantize` on a GGUF file of the matrices, and decodes what it wrote.

    llama.cpp's converter also reorders the rows of queries and keys. That changes no row's error, so it is left out.
    """
    import gguf

    config = model.config
    if config.model_type != "llama":
        raise SystemExit(f"The llama.cpp rows need a Llama model, not {config.model_type}; leave them out with --only.")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors = {names.get_name(key, try_suffixes=(".weight",)): each.data for key, each in model.named_parameters()}
    scored = {names.get_name(target.key, try_suffixes=(".weight",)) for target in targets(model)}
    with tempfile.TemporaryDirectory() as scratch:
        source, result = Path(scratch, "float.gguf"), Path(scratch, "quantized.gguf")
        writer = gguf.GGUFWriter(source, "llama")
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_vocab_size(config.vocab_size)
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        command = ["llama-quantize", source, result, kind, str(torch.get_num_threads())]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(f"llama-quantize failed:\n{done.stderr}")
        written = {each.name: each for each in gguf.GGUFReader(result).tensors}
        for name in scored:
            tensors[name].copy_(torch.tensor(gguf.dequantize(written[name].data, written[name].tensor_type)))
        return 8 * sum(int(written[name].n_bytes) for name in scored) / sum(tensors[name].numel() for name in scored)


def gptq(model: PreTrainedModel, width: int, text: Path) -> float:
    """llm-compressor's GPTQ at its defaults. A group stores a 16-bit scale and a zero point of `width` bits."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    ids = tokenizer(text.read_text(encoding="utf-8"), verbose=False).input_ids
    if (stride := len(ids) // CALIBRATION_WINDOWS) < CALIBRATION_WINDOW:
        raise SystemExit(f"{text} has {len(ids)} tokens; {CALIBRATION_WINDOWS * CALIBRATION_WINDOW} are needed.")
    windows = [ids[index * stride :][:CALIBRATION_WINDOW] for index in range(CALIBRATION_WINDOWS)]
    data = Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(window) for window in windows]})
    chosen = targets(model)
    weights = {"num_bits": width, "type": "int", "symmetric": False, "strategy": "group", "group_size": GROUP}
    recipe = GPTQModifier(config_groups={"all": {"targets": [target.name for target in chosen], "weights": weights}})
    worked = type(model).from_pretrained(model.name_or_path, dtype=model.dtype)
    oneshot(
        model=worked,
        processor=tokenizer,
        dataset=data,
        recipe=recipe,
        max_seq_length=CALIBRATION_WINDOW,
        num_calibration_samples=CALIBRATION_WINDOWS,
        shuffle_calibration_samples=False,
    )
    for target in chosen:
        rounded = worked.get_submodule(target.name).weight.data
        if (rounded.reshape(-1, GROUP).sort().values.diff() != 0).sum(1).max() >= 2**width:
            raise SystemExit(f"llm-compressor left {target.name} with more than {2**width} levels in a group.")
        model.get_parameter(target.key).data.copy_(rounded)
    return width + (16 + width) / GROUP
