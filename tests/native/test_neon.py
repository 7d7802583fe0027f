"""Parity tests on the NEON path, cross-compiled and emulated. With no OpenMP there, it also runs our own threads."""

import ctypes
import shutil
import struct
import subprocess
from dataclasses import is_dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from dynquant_hf.kernels import guard, registry
from dynquant_hf.kernels.cpu.step import CpuStep
from tests.kernels import test_cpu, test_cpu_gradients, test_cpu_step, test_fit, test_parity, test_step, test_trellis
from tests.kernels.conftest import Target

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
DEQUANTIZE, FIT, MATMUL, STEP, SEARCH, TRANSPOSED = range(6)
INTEGER, INPUT, OUTPUT, BOTH = range(4)
THREADS = 3

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, (COMPILER, EMULATOR, "cmake"))), reason=f"needs {COMPILER}, {EMULATOR} and cmake"
)


class Buffer(NamedTuple):
    address: int
    size: int
    kind: int = INPUT


class Described(NamedTuple):
    codes: int
    groups: int
    row_scale: int
    col_scale: int
    perm: int
    experts: int
    n: int
    k: int
    bits: int
    blocks: int
    groups_per_row: int
    group_shift: int
    wide: int

    def buffers(self):
        rows, columns = self.experts * self.n, self.experts * self.k
        row_bytes = (self.blocks * self.bits * 4, self.groups_per_row * (4 if self.wide else 2), 2)
        return list(map(Buffer, self[:5], [*(rows * size for size in row_bytes), columns * 2, columns * 4]))


def unpack(described):
    return Described(*guard._WEIGHT.unpack(described))


def floats(address, count, dtype, kind=INPUT):
    return Buffer(address, count * (2 if dtype else 4), kind)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    value = vars(value) if is_dataclass(value) else value
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


class EmulatedModule:
    """The functions of `_cpu`, with the memory behind each pointer sent to driver.cpp and back."""

    PATHS = "neon"

    def __init__(self, process):
        self.process = process

    def call(self, kernel, w, *arguments):
        self.send(kernel, THREADS, *w.buffers(), *w[5:], *arguments)

    def send(self, kernel, *arguments):
        arguments = [0 if isinstance(item, Buffer) and not item.address else item for item in arguments]
        request = [struct.pack("2q", kernel, len(arguments))]
        for item in arguments:
            kind, value = (item.kind, item.size) if isinstance(item, Buffer) else (INTEGER, item)
            sent = ctypes.string_at(item.address, value) if kind in (INPUT, BOTH) else b""
            request += [struct.pack("2q", kind, value), sent]
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        for item in arguments:
            if isinstance(item, Buffer) and item.kind in (OUTPUT, BOTH):
                reply = self.process.stdout.read(item.size)
                assert len(reply) == item.size, "the driver crashed"
                ctypes.memmove(item.address, reply, item.size)

    def dequantize(self, path, threads, described, indices, start, count, out, dtype):
        w = unpack(described)
        self.call(
            DEQUANTIZE, w, Buffer(indices, count * 8), start, count, floats(out, count * w.k, dtype, OUTPUT), dtype
        )

    def fit(
        self, path, threads, described, values, importance, stride, row_scale, starts, count, rounds, integer, *out
    ):
        w = unpack(described)
        sizes = (w.buffers()[0].size, w.buffers()[1].size, w.n * w.groups_per_row * 4)
        matrices = (Buffer(values, w.n * w.k * 4), Buffer(importance, (w.n if stride else 1) * w.k * 4), stride)
        search = (Buffer(starts, count * 8), count, rounds, integer)
        self.call(FIT, w, *matrices, Buffer(row_scale, w.n * 4), *search, *map(Buffer, out, sizes, [OUTPUT] * 3))

    def matmul(self, path, threads, described, x, rows, bias, out, dtype):
        self.expert_matmul(path, threads, described, x, rows, 0, 1, out, dtype, bias)

    def matmul_transposed(self, path, threads, described, grad, tokens, out, dtype):
        w = unpack(described)
        given, made = floats(grad, tokens * w.n, dtype), floats(out, tokens * w.k, dtype, OUTPUT)
        self.call(TRANSPOSED, w, given, tokens, made, dtype)

    def expert_matmul(self, path, threads, described, x, tokens, experts, slots, out, dtype, bias=0):
        w, rows = unpack(described), tokens * slots
        tensors = (floats(x, tokens * w.k, dtype), floats(bias, w.n, dtype), floats(out, rows * w.n, dtype, OUTPUT))
        self.call(MATMUL, w, *tensors, dtype, rows, Buffer(experts, rows * 8), slots)

    def search_trellis(self, path, threads, aim, previous, rows, columns, bits, keep, out):
        inputs = Buffer(aim, rows * columns * 4), Buffer(previous, rows * 4)
        self.send(SEARCH, THREADS, *inputs, rows, columns, bits, keep, Buffer(out, rows * keep * 4, OUTPUT))

    def start(self, step, index):
        """In place of `CpuStep.start`, because only the step knows the tensors behind its structures."""
        tensors = {tensor.data_ptr(): tensor.nbytes for tensor in tensors_in(step._operations) if tensor.numel()}
        memory = [item for address, size in tensors.items() for item in (address, Buffer(address, size, BOTH))]
        packed = Buffer(step._packed.data_ptr(), step._packed.nbytes)
        self.send(STEP, THREADS, packed, len(step._operations), index, *memory)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    build = tmp_path_factory.mktemp("neon")
    options = {
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
        "CXX_COMPILER": COMPILER,
        "BUILD_TYPE": "Release",
        "EXE_LINKER_FLAGS": "-static",
    }
    definitions = [f"-DCMAKE_{name}={value}" for name, value in options.items()]
    subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", build, *definitions], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "driver"


@pytest.fixture(scope="module")
def target(driver):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([EMULATOR, "-cpu", "neoverse-n1", driver], **pipes) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        assert process.stdout.readline() == b"neon\n"
        state = vars(registry.backends()["cpu"])
        patch.setitem(state, "_module", module := EmulatedModule(process))
        patch.setattr(CpuStep, "start", lambda step, index: module.start(step, index))
        patch.setitem(state, "_path", 0)
        yield Target("cpu", torch.device("cpu"))


@pytest.fixture(scope="module")
def device(target):
    return target.device


def test_a_processor_without_dot_products_gets_the_portable_path(driver):
    result = subprocess.run([EMULATOR, "-cpu", "cortex-a53", driver], input=b"", capture_output=True, check=True)
    assert result.stdout == b"portable\n"


test_every_scheme = test_parity.test_every_scheme
test_any_shape = test_parity.test_any_shape
test_non_finite_inputs = test_parity.test_a_non_finite_input_spoils_its_own_row_only
test_gather = test_parity.test_gather
test_experts = test_parity.test_experts
test_fit_quality = test_fit.test_the_fit_is_as_good_as_the_reference_and_reports_its_error
test_degenerate_groups = test_fit.test_degenerate_groups
test_extremes = test_cpu.test_the_largest_codes_and_bytes_do_not_saturate
test_conversions = test_cpu.test_decoding_gives_the_bits_of_the_reference
test_outliers = test_cpu.test_outliers_among_zeros_and_in_experts
test_rounded_gradients = test_cpu_gradients.test_any_shape
test_gradient_extremes = test_cpu_gradients.test_the_largest_sums_do_not_overflow
test_step_products = test_step.test_a_product
test_step_experts = test_step.test_experts
test_step_attention = test_cpu_step.test_attention_with_heads_of_odd_sizes_and_large_scores
test_step_attention_parity = test_step.test_attention
test_step_routing = test_step.test_routing
test_step_adding = test_step.test_adding
test_step_gates = test_cpu_step.test_gates_over_the_range_of_their_inputs
test_trellis_sizes = test_trellis.test_awkward_trellis_sizes
test_trellis_extremes = test_cpu.test_the_largest_trellis_sums_do_not_overflow
test_trellis_batches = test_cpu.test_a_trellis_token_gets_the_same_bits_in_any_batch
test_trellis_non_finite_inputs = test_trellis.test_a_non_finite_input_spoils_its_own_trellis_row_only
test_trellis_step_experts = test_step.test_trellis_experts
test_trellis_search = test_trellis.test_a_row_is_searched_alike_in_any_company
test_trellis_search_errors = test_cpu.test_a_trellis_search_is_near_the_best_on_both_sides_of_an_overflow
