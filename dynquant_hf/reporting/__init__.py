"""What was done to a model, and what it cost."""

from dynquant_hf.reporting.evaluation import evaluate
from dynquant_hf.reporting.table import report

__all__ = ["evaluate", "report"]
