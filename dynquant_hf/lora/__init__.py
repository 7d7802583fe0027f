"""Fine-tuning with PEFT."""

from dynquant_hf.lora.merge import merge_lora
from dynquant_hf.lora.residual import init_lora_from_residual

__all__ = ["init_lora_from_residual", "merge_lora"]
