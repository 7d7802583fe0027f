#!/bin/sh
# Runs the CPU kernels' tests under AddressSanitizer and UBSan, on every instruction set of this processor.
# Needs Linux, GCC, and the development environment on the PATH. Usage: sanitize.sh [build folder]
# TESTS, an expression for pytest's -k, narrows the run.
set -eu
cd "$(dirname "$0")/../.."
mkdir -p "${1:-build/sanitize}"
build=$(cd "${1:-build/sanitize}" && pwd)
python=${PYTHON:-python}
compiler=${CXX:-g++}

cmake -S . -B "$build" -DDYNQUANT_BUILD_CUDA=OFF -DCMAKE_BUILD_TYPE=Sanitize \
  -DPython_EXECUTABLE="$("$python" -c 'import sys; print(sys.executable)')" -DCMAKE_CXX_COMPILER="$compiler" \
  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
cmake --build "$build" --parallel 2

unset DYNQUANT_CPU_ISA DYNQUANT_BACKEND
export DYNQUANT_NATIVE_PATH="$build/csrc/cpu" ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1
# The sanitizer has to load first, and to find the C++ library then, or it cannot follow torch's exceptions.
LD_PRELOAD="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)"
export LD_PRELOAD
"$python" - <<'PYTHON'
import os
import sys

import pytest

from dynquant_hf.kernels import native

module = native.load("_cpu")
with open("/proc/self/maps") as maps:
    if os.path.realpath(os.environ[native.PATH_VARIABLE]) not in maps.read():
        sys.exit(f"The sanitized module did not load; found {module}.")
names = ("parity", "trellis", "fit", "step", "cpu", "cpu_gradients", "cpu_parity", "cpu_step", "cpu_step_parity")
files = [f"tests/kernels/test_{name}.py" for name in names]
chosen = f"not reference_on and not on_cuda and not triton_on and ({os.environ.get('TESTS') or 'test'})"
# Capturing the descriptors would lose a sanitizer's report.
sys.exit(pytest.main(["-q", "-x", "--capture=sys", "-k", chosen, *files]))
PYTHON
