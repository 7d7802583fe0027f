"""Parity tests on the NEON path, cross-compiled and emulated. With no OpenMP there, it also runs our own threads."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from dynquant_hf.kernels import guard, registry
from tests.kernels import test_cpu, test_fit, test_parity
from tests.kernels.conftest import Target

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
DEQUANTIZE, FIT, MATMUL = range(3)
INTEGER, INPUT, OUTPUT = range(3)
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


class EmulatedModule:
    """The functions of `_cpu`, with the memory behind each pointer sent to driver.cpp and back."""

    PATHS = "neon"

    def __init__(self, process):
        self.process = process

    def call(self, kernel, w, *arguments):
        arguments = (THREADS, *w.buffers(), *w[5:], *arguments)
        arguments = [0 if isinstance(item, Buffer) and not item.address else item for item in arguments]
        request = [struct.pack("2q", kernel, len(arguments))]
        for item in arguments:
            kind, value = (item.kind, item.size) if isinstance(item, Buffer) else (INTEGER, item)
            request += [struct.pack("2q", kind, value), ctypes.string_at(item.address, value) if kind == INPUT else b""]
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        for item in arguments:
            if isinstance(item, Buffer) and item.kind == OUTPUT:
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

    def expert_matmul(self, path, threads, described, x, tokens, experts, slots, out, dtype, bias=0):
        w, rows = unpack(described), tokens * slots
        tensors = (floats(x, tokens * w.k, dtype), floats(bias, w.n, dtype), floats(out, rows * w.n, dtype, OUTPUT))
        self.call(MATMUL, w, *tensors, dtype, rows, Buffer(experts, rows * 8), slots)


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
        patch.setitem(state, "_module", EmulatedModule(process))
        patch.setitem(state, "_path", 0)
        yield Target("cpu", torch.device("cpu"))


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
