"""Measuring which of a model's weights matter."""
