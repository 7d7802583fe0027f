"""`dynquant inspect`."""

from dataclasses import asdict
from pathlib import Path

from dynquant_hf.cli.models import load_quantized
from dynquant_hf.cli.outcome import Outcome
from dynquant_hf.reporting.table import report


def run(model: str, plot: Path | None, trust_remote_code: bool) -> Outcome:
    summary = report(load_quantized(model, trust_remote_code=trust_remote_code))
    if plot:
        summary.plot().savefig(plot, dpi=150)
    return Outcome(asdict(summary), repr(summary))
