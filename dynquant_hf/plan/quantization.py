"""A finished plan at work: it fits each weight as it arrives, and at the end reviews and records the result."""

import warnings
from dataclasses import dataclass, field, replace

from torch import Tensor

from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.calibrate.isolation import isolated
from dynquant_hf.checkpoint.reader import FloatWeights
from dynquant_hf.checkpoint.rounded.tensor import DTYPES, dtype_of
from dynquant_hf.checkpoint.source import checksums
from dynquant_hf.checkpoint.transfer import moved
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.cache import Cache
from dynquant_hf.plan.planner import Plan
from dynquant_hf.plan.recipe import Proof, Recipe, packed_checksum
from dynquant_hf.plan.review import review
from dynquant_hf.solve.fit import Fit

# Packed tensors pin the freed slabs between them, so the heap is trimmed after this many weights on the CPU.
_TRIM_WEIGHTS = 2**24


@dataclass
class Quantization:
    plan: Plan
    #: It has proofs if this load repeats an earlier one.
    recipe: Recipe
    weights: FloatWeights | None
    #: What has been fitted ahead of loading, on the CPU.
    fitted: dict[str, Fit]
    #: Where the recipe is to be kept, if anywhere.
    cache: Cache | None
    #: Whether the recipe was given. One from the cache is known to be for these weights and this software.
    is_given: bool = False
    errors: dict[str, float] = field(default_factory=dict, init=False)
    proofs: dict[str, Proof] = field(default_factory=dict, init=False)
    #: Of each float weight.
    checksums: list[dict[str, str]] = field(default_factory=list, init=False)
    untrimmed: int = field(default=0, init=False)

    def fit(self, target: Target, stored: Tensor) -> Fit:
        """The packed form of a float parameter that has just been loaded, on its device."""
        with naming(target.key), isolated(stored.device):
            weight = self._uncast(target, target.arrange(stored))
            self.checksums.append(found := checksums(weight[0]))
            fit = self.fitted.pop(target.name, None) or self.plan.fit(target, weight)
        self.errors[target.name] = fit.error
        self.proofs[target.name] = Proof(" ".join(found.values()), packed_checksum(fit.weight), stored.device.type)
        self.untrimmed += target.numel * stored.is_cpu
        if self.untrimmed >= _TRIM_WEIGHTS:
            self.untrimmed = 0
            trim_heap()
        return replace(fit, weight=fit.weight.to(stored.device))

    def _uncast(self, target: Target, weight: Tensor) -> Tensor:
        """The checkpoint's own values, which were priced, so that a recipe gives the same bytes in any dtype."""
        if self.weights is None:
            return weight
        checkpoint = self.weights.checkpoint
        own = DTYPES.get(dtype_of(checkpoint.stored[checkpoint.sources(target.key)[0]]), weight.dtype)
        if weight.dtype == own or weight.dtype.itemsize > own.itemsize:
            return weight
        return moved(target.arrange(checkpoint.read(target.key)), weight.device)

    def finish(self) -> tuple[Recipe, tuple[str, ...]]:
        """When every weight is fitted, warn once if the model is far off. Returns its recipe and the layers to flag."""
        recipe = replace(self.recipe, proofs=self.proofs)
        self._compare()
        if self.cache and self.proofs != self.recipe.proofs:
            self.cache.keep(recipe)
        if verdict := review(self.plan, recipe.findings.parts, recipe.measurements, self.errors):
            warnings.warn(verdict.message, stacklevel=1)
        return recipe, verdict.flagged if verdict else ()

    def _compare(self) -> None:
        """With another `device_map` even a first load gives other bytes, so the cache promises nothing for that."""
        pairs = {name: (each, self.proofs[name]) for name, each in self.recipe.proofs.items() if name in self.proofs}
        for name, (then, now) in pairs.items():  # transformers would hide an error that is raised while it loads
            if self.is_given and then.original != now.original:
                raise ValueError(
                    f"The recipe is for another model: {name} has other weights. Load the checkpoint, and the "
                    "revision of it, that was quantized then."
                )
        other = [
            name
            for name, (then, now) in pairs.items()
            if then.packed != now.packed and (self.is_given or then.device == now.device)
        ]
        if other:
            then = pairs[other[0]][0]
            same = f"on a {then.device} device" + (f" in {self.recipe.dtype}" if self.recipe.fed_back else "")
            warnings.warn(
                f"{len(other)} of {len(pairs)} layers, such as {other[0]}, are not rounded exactly as in the earlier "
                f"load that this one repeats. They have the same widths. That load ran {same}, and sums differ "
                "between processors, numbers of threads and releases. For the same bytes anywhere, save the "
                "quantized model with save_pretrained.",
                stacklevel=1,
            )
