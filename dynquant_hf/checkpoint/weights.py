"""The float weights of a load's targets, read from the checkpoint whenever they are needed."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from dynquant_hf.checkpoint.reader import Checkpoint
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.target import Target
from dynquant_hf.solve.balance import Profile, profile_weight


@dataclass
class FloatWeights:
    checkpoint: Checkpoint
    #: Where the work on them is done.
    device: torch.device
    profiles: dict[str, Profile] = field(default_factory=dict)

    def read(self, target: Target) -> Tensor:
        """`[E, N, K]` on the CPU. It may be mapped from the file: do not write to it."""
        with naming(target.key):
            return target.arrange(self.checkpoint.read(target.key))

    def profile(self, target: Target, weight: Tensor) -> Profile:
        """Of the `weight` that was read for `target`. It is computed once."""
        if target.name not in self.profiles:
            with naming(target.key):
                self.profiles[target.name] = profile_weight(weight.to(self.device))
        return self.profiles[target.name]
