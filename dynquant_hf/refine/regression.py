"""One layer's least-squares problem, from samples of its inputs to a packed weight."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dynquant_hf.calibrate.running import NotFinite
from dynquant_hf.format import Layout
from dynquant_hf.kernels.backend import has_fast_bfloat16
from dynquant_hf.kernels.search import Search
from dynquant_hf.refine.hessians import Inputs
from dynquant_hf.solve.coupling import Coupling
from dynquant_hf.solve.feedback import fit_in_turns, fit_with_feedback
from dynquant_hf.solve.fit import Fit

# Other text has other correlations, however many samples there are of this one.
_SHRINK = 0.15
# The share of earlier layers' error that a layer tries to undo. The rest would be fitted to this text alone.
_CORRECTED = 0.6
# An expert's own tokens are blended with this many tokens' worth of its bank's average.
_PRIOR_TOKENS = 8


@dataclass
class Samples:
    """The layer gets `given`, and is to return what its original makes of `wanted`, plus `offsets / gain`."""

    given: Inputs
    wanted: Inputs | None = None
    mass: list[Tensor] | None = None  # how much each token of each batch counts
    offsets: list[Tensor] | None = None
    gain: float = 1.0

    def fit(self, weight: Tensor, layout: Layout, search: Search, coupling: Coupling | None, backend: str) -> Fit:
        """Quantize the original `weight [E, N, K]`, a few experts at a time."""

        def fit(some: slice, part: Layout) -> Fit:
            with torch.autocast(weight.device.type, enabled=False):
                hessian, pull = self._moments(range(some.start, some.stop), weight[some])
                if not hessian.diagonal(dim1=1, dim2=2).isfinite().all():
                    raise NotFinite("its activations are not finite; try dtype=torch.bfloat16 or torch.float32")
                return fit_with_feedback(weight[some], hessian, part, None, search, _SHRINK, pull, coupling, backend)

        return fit_in_turns(layout, fit)

    def _moments(self, experts: range, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """The Hessian and the pull of `fit_with_feedback`."""
        k, device = weight.shape[2], weight.device
        dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
        hessian = weight.new_zeros(len(experts), k, k, dtype=torch.float32)
        pull = None if self.wanted is None else torch.zeros(weight.shape, dtype=torch.float32, device=device)
        weight = weight if pull is None else weight.to(dtype)
        counts, energy, tokens = hessian.new_zeros(len(experts), 1), hessian.new_zeros(k), 0
        for batch, rows in enumerate(self.given.rows):
            root = rows.new_ones(len(rows), 1, dtype=torch.float32)
            if self.mass is not None:
                root = self.mass[batch].sqrt().repeat_interleave(len(rows) // len(self.mass[batch]))[:, None]
            x = (rows * root).to(dtype)
            if self.given.routes:
                energy, tokens = energy + x.float().square().sum(0), tokens + len(x)
            if self.wanted is not None:
                share = root
                if self.given.routes:  # a row that the original sent to other experts has no counterpart
                    same = self.given.routes[batch][:, :, None] == self.wanted.routes[batch][:, None]
                    share = root * same.flatten(1).any(1, keepdim=True)
                drift = ((self.wanted.rows[batch] - rows) * share).to(dtype)
            for index, picked in enumerate(self.given.picks(batch, experts)):
                own = x[picked]
                counts[index] += len(own)
                hessian[index] += own.T @ own
                if pull is not None:
                    missed = drift[picked] @ weight[index].T
                    if self.offsets is not None:
                        missed += self.offsets[batch] * (root / self.gain)
                    pull[index] += missed.T @ own
        # As if there were K more samples, uncorrelated: few samples of many inputs must not be trusted.
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        diagonal += k * (diagonal + _PRIOR_TOKENS * energy / max(1, tokens)) / (counts + _PRIOR_TOKENS)
        return hessian, None if pull is None else pull.mul_(_CORRECTED)
