"""Fine-tuning with PEFT. Importing it makes stock PEFT and FSDP2 ready for packed models."""

from dynquant_hf.lora import patches, sharding
from dynquant_hf.lora.merge import merge_lora
from dynquant_hf.lora.residual import init_lora_from_residual

patches.install()
sharding.install()

__all__ = ["init_lora_from_residual", "merge_lora"]
