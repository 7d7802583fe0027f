import subprocess
import sys

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from dynquant_hf import report
from tests.generate.running import check
from tests.models import load

pytestmark = pytest.mark.real_model

# Private memory only: the checkpoint's pages are mapped from its file, and the system may drop them at any time.
PEAK_MEMORY = """
import re, sys, threading, time
from transformers import AutoModelForCausalLM, LlamaForCausalLM
from dynquant_hf import DynQuantConfig

def private():
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])

def watch():
    while True:
        samples.append(private())
        time.sleep(0.005)

samples = [private()]
threading.Thread(target=watch, daemon=True).start()
AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=DynQuantConfig(), device_map="cpu")
print(max(samples) - samples[0])
"""


@pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available())
def test_the_one_line_answers_a_question_with_the_fused_step(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = load(name, device_map=device), AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    with torch.inference_mode():
        result = check(model, prompt.to(device), steps=16, tolerance=0.1, do_sample=False, eos_token_id=None)
    assert "Paris" in tokenizer.decode(result.sequences[0])
    assert 4.23 <= report(model).bits_per_weight <= 4.25
    assert len({layer.bits for layer in report(model).layers}) >= 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_float_model_is_never_resident():
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    with open(hf_hub_download(name, "model.safetensors"), "rb") as file:
        float_bytes = file.seek(0, 2)
    result = subprocess.run([sys.executable, "-c", PEAK_MEMORY, name], capture_output=True, text=True, check=True)
    print(int(result.stdout), float_bytes)
    assert int(result.stdout) < 0.8 * float_bytes
