"""Quantizes a small chat model as it loads, and asks it a question."""

import time

from transformers import AutoModelForCausalLM, AutoTokenizer

from dynquant_hf import DynQuantConfig, report

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France, and what is it known for?"

model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=DynQuantConfig())
tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer.apply_chat_template(
    [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt", return_dict=True
).to(model.device)


def ask(**options: bool) -> tuple[list[int], float]:
    """The answer's tokens, and how many came in a second."""
    start = time.perf_counter()
    output = model.generate(**prompt, max_new_tokens=64, do_sample=False, **options)
    tokens = output[0, prompt["input_ids"].shape[1] :].tolist()
    return tokens, len(tokens) / (time.perf_counter() - start)


model.generate(**prompt, max_new_tokens=2, do_sample=False)  # the first call pays for one-time set-up
answer, rate = ask()
summary = report(model)
_, plain_rate = ask(disable_compile=True)
print(f"\nQuestion: {QUESTION}\nAnswer:   {tokenizer.decode(answer, skip_special_tokens=True)}\n")
print(f"Size:     {summary.float_nbytes / 1e6:.0f} MB before, {summary.nbytes / 1e6:.0f} MB after")
print(f"Widths:   {sorted({layer.bits for layer in summary.layers})} bits, {summary.bits_per_weight:.2f} on average")
print(f"Speed:    {rate:.0f} tokens per second, against {plain_rate:.0f} with disable_compile=True")
print(f"Path:     {summary.generation}")
print(f"Backend:  {', '.join(sorted({layer.backend for layer in summary.layers}))}")
