"""What was done to a model, and what it cost."""

from dynquant_hf.report.evaluation import evaluate
from dynquant_hf.report.table import report

__all__ = ["evaluate", "report"]
