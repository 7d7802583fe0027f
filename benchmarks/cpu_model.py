"""Times a whole model through stock `generate` on the CPU, beside floats, NF4 and llama.cpp.

Decoding is the time per token after the first, following a short and a long prompt. Prefill is the time to the
first token of the long one. The contestants take turns, so that a busy host slows them all alike, and each figure is
the median of the rounds.

    python benchmarks/cpu_model.py
    python benchmarks/cpu_model.py --gguf smollm2-q4_0.gguf --saved quantized --peers bf16 fp32 nf4
    python benchmarks/cpu_model.py --trellis --saved quantized
    python benchmarks/cpu_model.py --model ibm-granite/granite-3.1-1b-a400m-instruct
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel, StoppingCriteria

from dynquant_hf import DynQuantConfig, report
from dynquant_hf.kernels import registry

try:
    import llama_cpp
except ImportError:
    llama_cpp = None

SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS = 16, 1024, 64
# Given a prompt and a count, generates that many tokens and returns the time at which each appeared.
Generate = Callable[[list[int], int], list[float]]


class Stopwatch(StoppingCriteria):
    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **kwargs: object) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool)


def with_transformers(model: PreTrainedModel, prompt: list[int], count: int, **options: object) -> list[float]:
    ids, stopwatch = torch.tensor([prompt]), Stopwatch()
    options |= {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "stopping_criteria": [stopwatch]}
    model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return stopwatch.times


def with_llama_cpp(model: "llama_cpp.Llama", prompt: list[int], count: int) -> list[float]:
    model.reset()
    return [time.perf_counter() for _ in zip(range(count), model.generate(prompt, temp=0), strict=False)]


def write_random_gguf(name: str, path: Path) -> None:
    """A Llama of the model's shapes, with the types that llama.cpp's Q4_0 recipe gives a narrow, tied model."""
    import gguf

    config = AutoConfig.from_pretrained(name)
    if config.model_type != "llama" or not config.tie_word_embeddings:
        raise SystemExit(f"{path} does not exist, and only a tied Llama can be made up; convert {name} to GGUF.")
    hidden, inner = config.hidden_size, config.intermediate_size
    keys = hidden // config.num_attention_heads * config.num_key_value_heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    def add(tensor: str, *shape: int, kind: str = "Q4_0") -> None:
        stored = gguf.GGMLQuantizationType[kind if len(shape) == 2 else "F32"]
        writer.add_tensor(f"{tensor}.weight", gguf.quantize(torch.randn(shape).numpy() / 50, stored), raw_dtype=stored)

    add("token_embd", config.vocab_size, hidden, kind="Q8_0")
    add("output_norm", hidden)
    rows = {"attn_q": hidden, "attn_k": keys, "attn_v": keys, "attn_output": hidden, "ffn_gate": inner, "ffn_up": inner}
    for block in range(config.num_hidden_layers):
        for part, count in rows.items():
            add(f"blk.{block}.{part}", count, hidden)
        add(f"blk.{block}.ffn_down", hidden, inner)
        add(f"blk.{block}.attn_norm", hidden)
        add(f"blk.{block}.ffn_norm", hidden)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized(name: str, folder: Path | None, **options: object) -> PreTrainedModel:
    if folder and folder.exists():
        return AutoModelForCausalLM.from_pretrained(folder)
    config = DynQuantConfig(**options)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, quantization_config=config)
    if folder:
        model.save_pretrained(folder)
    return model


def contestants(arguments: argparse.Namespace) -> Iterator[tuple[str, Generate]]:
    name, saved, peers = arguments.model, arguments.saved, arguments.peers
    default = quantized(name, saved and saved / "default")
    packed = quantized(name, saved and saved / "packed", quantize_embeddings=True)
    models = {"dynquant-hf": default, "dynquant-hf, packed embeddings": packed}
    if arguments.trellis:
        models["dynquant-hf, trellis"] = quantized(name, saved and saved / "trellis", encoding="trellis")
    for label, model in models.items():
        with_transformers(model, [100] * SHORT_PROMPT, 3)
        print(f"{label}: {report(model).generation}")
        yield label, partial(with_transformers, model)
    if arguments.gguf:
        if not arguments.gguf.exists():
            write_random_gguf(name, arguments.gguf)
        print(f"llama.cpp {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}")
        threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
        for label, flash in (("llama.cpp Q4_0", False), ("llama.cpp Q4_0, flash attention", True)):
            peer = llama_cpp.Llama(
                str(arguments.gguf), n_ctx=2 * LONG_PROMPT, flash_attn=flash, verbose=False, **threads
            )
            yield label, partial(with_llama_cpp, peer)
    load = partial(AutoModelForCausalLM.from_pretrained, name)
    if "plain" in peers:
        yield "dynquant-hf, disable_compile=True", partial(with_transformers, default, disable_compile=True)
    if "bf16" in peers:
        yield "bf16", partial(with_transformers, load(dtype=torch.bfloat16))
    if "fp32" in peers:
        yield "fp32", partial(with_transformers, load(dtype=torch.float32))
    if "nf4" in peers:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
        yield "bitsandbytes NF4", partial(with_transformers, load(dtype=torch.bfloat16, quantization_config=nf4))


def rates(generate: Generate, prompt: list[int]) -> tuple[float, float]:
    """Tokens per second in decoding and in prefill."""
    start = time.perf_counter()
    times = generate(prompt, 1 + NEW_TOKENS)
    return (len(times) - 1) / (times[-1] - times[0]), len(prompt) / (times[0] - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--gguf", type=Path, help="the model in Q4_0; if missing, one of random weights is written")
    parser.add_argument("--saved", type=Path, help="a folder that keeps this model's quantized copies between runs")
    parser.add_argument("--peers", nargs="*", default=[], choices=["plain", "bf16", "fp32", "nf4"], help="slower rows")
    parser.add_argument("--trellis", action="store_true", help="add the trellis encoding, which is slow to quantize")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.gguf and llama_cpp is None:
        parser.error("--gguf needs llama-cpp-python, built for this processor")

    prompt = torch.randint(100, 10_000, (LONG_PROMPT,), generator=torch.Generator().manual_seed(0)).tolist()
    runs = dict(contestants(arguments))
    figures: dict[str, list[tuple[float, ...]]] = {name: [] for name in runs}
    for _ in range(arguments.rounds):
        short = {name: rates(run, prompt[:SHORT_PROMPT])[0] for name, run in runs.items()}
        for name, run in runs.items():
            figures[name].append((short[name], *rates(run, prompt)))

    isa = registry.resolve("cpu", torch.device("cpu")).isa
    print(f"\n{arguments.model}, {isa}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print(f"| Tokens per second | Decoding after {SHORT_PROMPT} | After {LONG_PROMPT} | Prefill of {LONG_PROMPT} |")
    print("|---|--:|--:|--:|")
    for name, rounds in figures.items():
        print("| {} | {:.1f} | {:.1f} | {:.0f} |".format(name, *map(statistics.median, zip(*rounds, strict=True))))


if __name__ == "__main__":
    main()
