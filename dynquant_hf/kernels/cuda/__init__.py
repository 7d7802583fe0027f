"""The backend for NVIDIA GPUs."""

from dynquant_hf.kernels.cuda.backend import CudaBackend as CudaBackend
