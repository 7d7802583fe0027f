"""The backend for CPUs."""

from dynquant_hf.kernels.cpu.backend import CpuBackend as CpuBackend
