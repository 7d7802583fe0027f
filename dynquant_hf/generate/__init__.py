"""Faster decode steps inside transformers' own `generate`.

Nothing that refers to a model's memory outlives a call: each call describes the model afresh and captures its own
step, which takes milliseconds. So no step can be stale, and threads share none.
"""
