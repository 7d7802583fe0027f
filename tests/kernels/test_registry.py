"""Choosing a backend: plug-ins, forced choices, and compiled modules that are missing or stale."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dynquant_hf import QuantLinear
from dynquant_hf.format import ENCODINGS, Layout, PackedWeight
from dynquant_hf.kernels import native, ops, registry
from dynquant_hf.solve.balance import Balance
from dynquant_hf.solve.feedback import fit_with_feedback
from dynquant_hf.solve.fit import SOLVERS, fit_weight
from tests.weights import decoded, random_packed

CPU = torch.device("cpu")
PLUG_IN = """
from dynquant_hf.kernels.backend import Backend

class Counting(Backend):
    name = "counting"
    priority = 200
    device_types = ("cpu",)
    calls = 0

    def matmul(self, x, weight, bias, exact):
        self.calls += 1
        return super().matmul(x, weight, bias, exact)

class Faulty(Counting):
    def refusal(self, device):
        raise OSError("no driver")
"""


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv(registry.BACKEND_VARIABLE, raising=False)
    caches = (registry.backends, registry._resolve, registry._warn_once, native.load)
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution on the path, in the form that pip leaves."""

    def install(target):
        (tmp_path / "npu_kernels.py").write_text(PLUG_IN)
        (record := tmp_path / "npu_kernels-1.0.dist-info").mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: npu-kernels\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text(f"[dynquant_hf.backends]\nnpu = {target}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def layer():
    return QuantLinear(random_packed(Layout(8, 64, 4, 32))).eval()


def test_a_plug_in_is_chosen_and_runs_the_layer(install):
    install("npu_kernels:Counting")
    linear = layer()
    torch.testing.assert_close(linear(torch.eye(64)), decoded(linear.packed).T)
    assert linear.backend == "counting"
    assert registry.backends()["counting"].calls == 1


@pytest.mark.parametrize(
    ("target", "cause"),
    [("npu_kernels:Absent", "Absent"), ("builtins:dict", "Backend subclass"), ("npu_kernels:Faulty", "no driver")],
)
def test_a_broken_plug_in_is_named_and_passed_over(install, target, cause):
    install(target)
    with pytest.warns(UserWarning, match=cause):
        assert layer().backend == "cpu"


def test_the_variable_forces_a_choice_and_an_argument_beats_it(monkeypatch):
    monkeypatch.setenv("DYNQUANT_BACKEND", "reference")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert layer().backend == "reference"
    assert registry.resolve("cpu", CPU).name == "cpu"


@pytest.mark.parametrize(("name", "error"), [("cuda", RuntimeError), ("fast", ValueError)])
def test_a_forced_backend_that_cannot_run_raises(monkeypatch, name, error):
    monkeypatch.setenv("DYNQUANT_BACKEND", name)
    with pytest.raises(error, match=f"DYNQUANT_BACKEND={name}"):
        layer()(torch.ones(64))


@pytest.mark.parametrize("cause", ["is not installed", "does not load", "was built for ABI"])
def test_an_unusable_module_gives_one_warning_with_cause_and_cure(monkeypatch, tmp_path, cause):
    if cause == "was built for ABI":
        monkeypatch.setattr(native, "ABI", native.ABI + 1)
    else:
        monkeypatch.setattr(native, "search_path", lambda: [tmp_path])
    if cause == "does not load":
        (tmp_path / "_cpu.abi3.so").write_text("not a library")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for linear in (layer(), layer()):
            torch.testing.assert_close(linear(torch.eye(64)), decoded(linear.packed).T)
            assert linear.backend == "reference"
        registry.resolve("auto", torch.device("cpu", 0))
    (message,) = (str(warning.message) for warning in caught)
    assert cause in message
    assert "pip install --force-reinstall" in message
    with pytest.raises(RuntimeError, match=cause):
        registry.resolve("cpu", CPU)


def test_the_reference_needs_only_common_types_and_stays_on_the_weights_device():
    """Ascend, Gaudi and Apple devices lack float64 and the wider unsigned integers."""
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if isinstance(out, torch.Tensor):
                seen.add((out.dtype, out.device))
            return out

    reference, x, routes = registry.backends()["reference"], torch.ones(2, 40), torch.tensor([[0], [1]])
    for encoding in ("compact", "wide"):
        weight = random_packed(Layout(8, 40, 5, 32, encoding, True, True, experts=2))
        with Watch(), torch.device("meta"):
            reference.matmul_transposed(reference.matmul(x, weight, None, True), weight)
            reference.expert_matmul_transposed(reference.expert_matmul(x, routes, weight, True), routes, weight)
    floats = {torch.float32, torch.float16, torch.bfloat16}
    assert {dtype for dtype, _ in seen} <= {*floats, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
    assert {device for _, device in seen} == {CPU}


@pytest.fixture
def signs(monkeypatch):
    """A made-up encoding with one sign for each weight, and a tensor that the affine encoding lacks."""

    def round_rows(rows):
        gain = rows.abs().mean(-1).half()
        return {"codes": (rows > 0).byte(), "gain": gain[..., None].view(torch.uint8)}, rows - rows.sign() * gain[
            ..., None
        ]

    def round_columns(columns, *_):
        stored, errors = round_rows(columns.mT.contiguous())
        return stored, errors.mT

    encoding = SimpleNamespace(
        TENSOR_NAMES=("codes", "gain"),
        tensor_specs=lambda layout: {
            "codes": ((layout.rows, layout.in_features), torch.uint8),
            "gain": ((layout.rows, 2), torch.uint8),
        },
        check_values=lambda weight: None,
        decode=lambda weight, rows: (2.0 * weight.codes[rows] - 1) * weight.gain[rows].view(torch.float16),
    )
    solver = SimpleNamespace(
        fit_rows=lambda rows, *_: (round_rows(rows)[0], round_rows(rows)[1].square()),
        visiting_order=lambda energy, layout: torch.arange(layout.in_features)[None],
        round_columns=round_columns,
    )
    monkeypatch.setitem(ENCODINGS, "signs", encoding)
    monkeypatch.setitem(SOLVERS, "signs", solver)
    return Layout(8, 64, 2, -1, "signs")


@pytest.mark.filterwarnings("ignore:dynquant_hf uses its slower")
@pytest.mark.parametrize("feedback", [False, True])
def test_a_second_encoding_is_fitted_and_runs_in_a_layer(signs, feedback):
    weight = torch.randn(1, 8, 64, generator=torch.Generator().manual_seed(0))
    expected = weight[0].sign() * weight[0].abs().mean(1, keepdim=True).half()
    if feedback:
        fit = fit_with_feedback(weight, torch.eye(64)[None], signs, backend="reference")
    else:
        fit = fit_weight(weight, signs, Balance(None, torch.ones(1, 64)), backend="reference")
    linear, x = QuantLinear.take_over(layer(), fit.weight), torch.eye(64, requires_grad=True)
    assert linear.state_dict().keys() == {"codes", "gain"}
    for out in (linear(x), ops.matmul(x, linear.packed)):
        torch.testing.assert_close(out, expected.T)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0][0], expected.sum(0))
    linear.become_float()
    assert linear.state_dict().keys() == {"weight"}


def test_a_backend_is_given_only_the_layouts_that_it_takes(install, signs, monkeypatch):
    install("npu_kernels:Counting")
    linear = QuantLinear(PackedWeight.empty(signs, CPU))
    with pytest.warns(UserWarning, match="counting backend cannot run: .* signs encoding"):
        linear(torch.ones(64))
    assert (linear.backend, layer().backend, registry.backends()["counting"].calls) == ("reference", "counting", 0)
    with pytest.raises(RuntimeError, match=r"cpu backend .* signs encoding"):
        ops.dequantize(linear.packed, backend="cpu")
    monkeypatch.setattr(registry.backends()["counting"], "takes", lambda layout: True)
    assert linear.backend == "counting"
