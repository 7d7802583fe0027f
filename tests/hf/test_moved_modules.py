"""The former names of modules, which pickles and programs use."""

import importlib
import pickle

import pytest

import dynquant_hf
from dynquant_hf.format.manifest import Manifest
from dynquant_hf.reporting import evaluation, plot, table


@pytest.mark.parametrize(
    ("module", "member"),
    [
        ("hf.manifest", Manifest),
        ("report", table.report),
        ("report.evaluation", evaluation.evaluate),
        ("report.plot", plot.plot_widths),
        ("report.table", table.Report),
    ],
)
def test_a_former_name_imports_and_unpickles(module, member):
    assert getattr(importlib.import_module(f"dynquant_hf.{module}"), member.__name__) is member
    assert pickle.loads(f"cdynquant_hf.{module}\n{member.__name__}\n.".encode()) is member
    assert dynquant_hf.report is table.report
