"""Times a whole model through `generate` on the CPU: ours with packed embeddings, floats, NF4 and llama.cpp.

Decoding is the time per token after the first, from a short prompt; prefill is the time to the first token of a
long one. Each figure is the best of a few runs.

    python benchmarks/cpu_model.py
    python benchmarks/cpu_model.py --gguf smollm2-q4_0.gguf
    python benchmarks/cpu_model.py --model ibm-granite/granite-3.1-1b-a400m-instruct --without-nf4
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel, StoppingCriteria

from dynquant_hf import DynQuantConfig, QuantExperts, QuantLinear
from dynquant_hf.kernels import registry

try:
    import bitsandbytes
except ImportError:
    bitsandbytes = None
try:
    import llama_cpp
except ImportError:
    llama_cpp = None

SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS = 16, 512, 32
RUNS, SECONDS_PER_FIGURE = 4, 4
# Given a prompt and a count, generates that many tokens and returns the time at which each appeared.
Generate = Callable[[list[int], int], list[float]]


class Stopwatch(StoppingCriteria):
    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **kwargs: object) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool)


def with_transformers(model: PreTrainedModel, prompt: list[int], count: int) -> list[float]:
    ids, stopwatch = torch.tensor([prompt]), Stopwatch()
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "stopping_criteria": [stopwatch]}
    model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return stopwatch.times


def with_llama_cpp(model: "llama_cpp.Llama", prompt: list[int], count: int) -> list[float]:
    model.reset()
    return [time.perf_counter() for _ in zip(range(count), model.generate(prompt, temp=0), strict=False)]


def without_products(model: PreTrainedModel) -> PreTrainedModel:
    """What is left is the time of transformers itself, which no kernel can save."""
    for layer in model.modules():
        if isinstance(layer, QuantLinear):
            layer.forward = lambda x, n=layer.out_features: x.new_zeros(*x.shape[:-1], n)
        elif isinstance(layer, QuantExperts):
            layer.forward = lambda x, experts, n=layer.layout.out_features: x.new_zeros(*experts.shape, n)
    return model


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


def contestants(arguments: argparse.Namespace) -> Iterator[tuple[str, Generate]]:
    load = partial(AutoModelForCausalLM.from_pretrained, arguments.model)
    model = load(dtype=torch.bfloat16, quantization_config=DynQuantConfig(quantize_embeddings=True))
    yield "ours, bf16 activations", partial(with_transformers, model)
    yield "ours, fp32 activations", partial(with_transformers, model.to(torch.float32))
    yield "ceiling: fp32, packed products skipped", partial(with_transformers, without_products(model))
    yield "bf16", partial(with_transformers, load(dtype=torch.bfloat16))
    yield "fp32", partial(with_transformers, load(dtype=torch.float32))
    if bitsandbytes and not arguments.without_nf4:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
        yield "bitsandbytes NF4", partial(with_transformers, load(dtype=torch.bfloat16, quantization_config=nf4))
    if arguments.gguf:
        if not arguments.gguf.exists():
            write_random_gguf(arguments.model, arguments.gguf)
        threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
        peer = llama_cpp.Llama(str(arguments.gguf), n_ctx=2 * LONG_PROMPT, verbose=False, **threads)
        yield "llama.cpp Q4_0", partial(with_llama_cpp, peer)


def best(rate: Callable[[], float]) -> float:
    rates, deadline = [rate()], time.perf_counter() + SECONDS_PER_FIGURE
    while len(rates) < RUNS and time.perf_counter() < deadline:
        rates.append(rate())
    return max(rates)


def decode_rate(generate: Generate, prompt: list[int]) -> float:
    times = generate(prompt[:SHORT_PROMPT], 1 + NEW_TOKENS)
    return (len(times) - 1) / (times[-1] - times[0])


def prefill_rate(generate: Generate, prompt: list[int]) -> float:
    start = time.perf_counter()
    return len(prompt) / (generate(prompt, 1)[0] - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--gguf", type=Path, help="the model in Q4_0; if missing, one of random weights is written")
    parser.add_argument("--without-nf4", action="store_true")
    arguments = parser.parse_args()
    if arguments.gguf and llama_cpp is None:
        parser.error("--gguf needs llama-cpp-python, built for this processor")

    prompt = torch.randint(100, 10_000, (LONG_PROMPT,), generator=torch.Generator().manual_seed(0)).tolist()
    isa = registry.resolve("cpu", torch.device("cpu")).isa
    rows = [
        f"| {name} | {best(partial(decode_rate, run, prompt)):.1f} | {best(partial(prefill_rate, run, prompt)):.0f} |"
        for name, run in contestants(arguments)
    ]
    print(f"\n{arguments.model}, {isa}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print(f"| Tokens/s | Decode | Prefill ({LONG_PROMPT}) |", "|---|--:|--:|", *rows, sep="\n")


if __name__ == "__main__":
    main()
