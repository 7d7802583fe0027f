"""The private names of torch that kernels and layers use. tests/kernels/test_torch_private.py watches each one."""

import torch

autocasting = torch._C._is_any_autocast_enabled
dispatch_modes = torch._C._len_torch_dispatch_stack
has_avx512_bfloat16 = torch.cpu._is_avx512_bf16_supported
has_storage = torch._C._has_storage
storage_at = torch._C._construct_storage_from_data_pointer
tracing = torch._C._get_tracing_state
transforming = torch._C._are_functorch_transforms_active
# Whether the backward pass in progress leaves the graph for another.
keeping_graph = torch._C._autograd._get_current_graph_task_keep_graph
# This gives a copy that shares its memory with the original until either is written to.
lazy_clone = torch._lazy_clone
# This reshapes without making a view, which autograd would forbid the caller to change in place.
unsafe_view = torch.ops.aten._unsafe_view.default
# A torch without CUDA lacks this function, and never gets as far as calling it.
raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", int)


def version_of(tensor: torch.Tensor) -> int:
    """A number that each change in place raises."""
    return 0 if tensor.is_inference() else tensor._version


def carrying_tangents() -> bool:
    """Whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0
