"""Choosing a backend: plug-ins, forced choices, and compiled modules that are missing or stale."""

import ast
import re
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dynquant_hf import DynQuantConfig, QuantLinear
from dynquant_hf.format import Layout, trellis
from dynquant_hf.kernels import native, ops, registry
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


def test_each_backend_that_is_offered_for_an_unknown_one_is_accepted():
    with pytest.raises(ValueError, match="use 'auto' or one of") as error:
        DynQuantConfig(backend="fast")
    offered = ast.literal_eval(re.search(r"\[.*\]", str(error.value))[0])
    assert [DynQuantConfig(backend=name).backend for name in ("auto", *offered)] == ["auto", *registry.backends()]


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
    layouts = [Layout(8, 40, 5, 32, encoding, True, True, experts=2) for encoding in ("compact", "wide")]
    for weight in map(random_packed, [*layouts, trellis.layout_of(8, 40, 5, 2)]):
        with Watch(), torch.device("meta"):
            reference.matmul_transposed(reference.matmul(x, weight, None, True), weight)
            reference.expert_matmul_transposed(reference.expert_matmul(x, routes, weight, True), routes, weight)
    floats = {torch.float32, torch.float16, torch.bfloat16}
    assert {dtype for dtype, _ in seen} <= {*floats, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
    assert {device for _, device in seen} == {CPU}


def test_a_backend_is_given_only_the_layouts_that_it_takes(install, monkeypatch):
    install("npu_kernels:Counting")
    linear = QuantLinear(random_packed(trellis.layout_of(8, 64, 2)))
    with pytest.warns(UserWarning, match="counting backend cannot run: .* trellis encoding"):
        linear(torch.ones(64))
    assert (linear.backend, layer().backend, registry.backends()["counting"].calls) == ("cpu", "counting", 0)
    with pytest.raises(RuntimeError, match=r"counting backend .* trellis encoding"):
        ops.dequantize(linear.packed, backend="counting")
    monkeypatch.setattr(registry.backends()["counting"], "takes", lambda layout: True)
    assert linear.backend == "counting"
