#!/bin/sh
# Runs the CUDA parity suite under compute-sanitizer: `sanitize_cuda.sh [memcheck | racecheck] [pytest options]`.
set -eu
tools=${1:-memcheck racecheck}
[ $# -eq 0 ] || shift
cd "$(dirname "$0")/../.."

for tool in $tools; do
  if [ "$tool" = memcheck ]; then
    # Without torch's cache every tensor is an allocation of its own, so that reading past one is seen.
    export PYTORCH_NO_CUDA_MEMORY_CACHING=1
    filter="--kernel-name kns=dynquant"
  else
    # Only torch's own kernels are left out: without cuBLAS's Hopper kernels, racecheck itself crashes.
    unset PYTORCH_NO_CUDA_MEMORY_CACHING
    filter="--kernel-name-exclude kns=2at"
  fi
  compute-sanitizer --tool "$tool" $filter --target-processes all --error-exitcode 1 \
    python -m pytest -q tests/kernels/test_training.py tests/kernels/test_trellis.py tests/kernels/test_step.py \
    tests/kernels/test_parity.py tests/kernels/test_fit.py -k cuda_on "$@"
done
