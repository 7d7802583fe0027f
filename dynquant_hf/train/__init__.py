"""Faster and smaller LoRA steps, inside a model's own forward pass."""
