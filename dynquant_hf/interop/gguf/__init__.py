"""Writes GGUF files for llama.cpp. Only `library.py` imports the optional packages, and only when it is called."""
