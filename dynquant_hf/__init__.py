"""Mixed-width quantization for Hugging Face models."""
