"""`dynquant eval`."""

from dataclasses import asdict
from pathlib import Path

from dynquant_hf.cli.models import load_model, load_preprocessor
from dynquant_hf.cli.outcome import Outcome
from dynquant_hf.reporting.evaluation import evaluate
from dynquant_hf.reporting.table import columns


def run(
    model: str, reference: str, text: Path, max_tokens: int, device: str | None, dtype: str, trust_remote_code: bool
) -> Outcome:
    ours, theirs = (load_model(name, device, dtype, trust_remote_code=trust_remote_code) for name in (model, reference))
    found = (load_preprocessor(name, trust_remote_code=trust_remote_code) for name in (reference, model))
    preprocessor = next(filter(None, found), None)
    tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
    result = evaluate(ours, theirs, str(text), tokenizer=tokenizer, max_tokens=max_tokens)
    rows = [
        ("KL divergence", f"{result.kl:.4f} nats"),
        ("Perplexity", f"{result.perplexity:.2f}, against {result.reference_perplexity:.2f} for the reference"),
        ("Same top token", f"{result.top1_agreement:.1%}"),
        ("Tokens", str(result.tokens)),
    ]
    return Outcome(asdict(result), columns(rows))
