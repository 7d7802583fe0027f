"""Run as a script: saves the logits that transformers and compressed-tensors alone give for each folder."""

import sys

import torch
from transformers import AutoModelForCausalLM

if __name__ == "__main__":
    sys.modules["dynquant_hf"] = None
    for folder in sys.argv[1:]:
        model, info = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", output_loading_info=True)
        if any(info.values()):
            sys.exit(f"{folder}: {info}")
        with torch.no_grad():
            torch.save(model(torch.load(f"{folder}/ids.pt")).logits.float(), f"{folder}/logits.pt")
