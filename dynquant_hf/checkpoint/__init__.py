"""Finding, identifying and reading checkpoints, and writing a folder whole or not at all."""
