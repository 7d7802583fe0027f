"""The search for a trellis stream, in plain torch: the specification of the native searches."""

import torch
from torch import Tensor

from dynquant_hf.format.stream import WINDOW, levels

#: The most columns in one search.
MAX_COLUMNS = 96
# The most branches that are compared at a time.
_BRANCHES = 2**21


def search_streams(aim: Tensor, previous: Tensor, bits: int, keep: int) -> Tensor:
    """See `Backend.search_trellis`."""
    book, step = levels(bits, aim.device), _BRANCHES * (1 if aim.is_cpu else 16) >> WINDOW
    parts = zip(aim.split(step), previous.split(step), strict=True)
    return torch.cat([_viterbi(some, before, book, bits) for some, before in parts])[:, :keep].contiguous()


def _viterbi(aim: Tensor, previous: Tensor, book: Tensor, bits: int) -> Tensor:
    """A window leads from the state in its low bits to the state in its high bits."""
    rows, states = len(aim), 2 ** (WINDOW - bits)
    costs = aim.new_full((rows, states), torch.inf).scatter_(1, previous.long()[:, None] >> bits, 0.0)
    choices = []
    for column in aim.T:
        branches = (book - column[:, None]).square_().view(rows, -1, states).add_(costs[:, None])
        costs, chosen = branches.view(rows, states, -1).min(2)
        choices.append(chosen.to(torch.uint8))
    state, windows = costs.argmin(1, keepdim=True), []
    for chosen in reversed(choices):
        windows.append(state << bits | chosen.gather(1, state))
        state = windows[-1] & states - 1
    return torch.cat(windows[::-1], dim=1).int()
