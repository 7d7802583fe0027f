"""The backend for any GPU that Triton supports."""

from dynquant_hf.kernels.triton.backend import TritonBackend as TritonBackend
