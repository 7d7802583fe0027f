"""The options of the `dynquant` command.

They live outside `dynquant_hf`, whose import loads torch and transformers, so that `--help` and a mistyped option
answer at once. Each command's work is done by `run` in the module of the same name in `dynquant_hf.cli`. The
exception is `dynquant run`, in `launch.py`, which needs no torch either.
"""
