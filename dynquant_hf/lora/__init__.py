"""Fine-tuning with PEFT. Importing it makes stock PEFT and FSDP2 ready for packed models."""

from dynquant_hf.lora import patches, sharding

patches.install()
sharding.install()
