"""What calibration finds out, with the model that it ran and without it."""

from dataclasses import dataclass, field

from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.part import Part
from dynquant_hf.calibrate.statistics import Statistics


@dataclass(frozen=True)
class ProbedPart:
    """A `Part` without its model and its inputs."""

    module: str  # the name of its model within the whole
    method: str
    writes: bool
    made_up: bool
    names: list[str]
    encoder: list[str]

    @classmethod
    def of(cls, part: Part, whole: PreTrainedModel) -> "ProbedPart":
        module = next(name for name, each in whole.named_modules() if each is part.model)
        return cls(module, part.method, part.writes, part.made_up, part.names, part.encoder)

    @property
    def place(self) -> tuple[str, str, bool, bool]:
        """No two parts of a model have the same."""
        return self.module, self.method, self.writes, self.made_up

    def within(self, whole: PreTrainedModel) -> Part:
        kind = {"writes": self.writes, "made_up": self.made_up}
        return Part(whole.get_submodule(self.module), self.method, [], [], self.names, self.encoder, **kind)


@dataclass(frozen=True)
class Findings:
    """The small share of a `Calibration` that is worth keeping. It holds none of the user's data."""

    statistics: Statistics = field(default_factory=dict)  # in bfloat16, and without couplings
    recorded: list[str] = field(default_factory=list)
    parts: list[ProbedPart] = field(default_factory=list)
    #: The token ids that the draft wrote.
    text: list[Tensor] = field(default_factory=list)


@dataclass
class Calibration:
    statistics: Statistics = field(default_factory=dict)
    #: The layers whose statistics are in the unit of a fine-tune's loss. The others belong to one of `parts`.
    recorded: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    #: The model that was probed, and a decoder's text.
    draft: PreTrainedModel | None = None
    sequences: list[Tensor] = field(default_factory=list)
    is_own_text: bool = False
    #: Whether the user was told that the probe failed.
    has_failed: bool = False

    def findings(self) -> Findings:
        return Findings(
            {name: each.narrowed() for name, each in self.statistics.items()},
            self.recorded,
            [ProbedPart.of(part, self.draft) for part in self.parts],
            [ids.cpu() for ids in self.sequences] if self.is_own_text else [],
        )

    @classmethod
    def recalled(cls, known: Findings, model: PreTrainedModel) -> "Calibration":
        """Enough to plan with. Its parts have no inputs, and `model` may be a skeleton."""
        statistics = {name: each.rounded() for name, each in known.statistics.items()}
        return cls(statistics, known.recorded, [part.within(model) for part in known.parts])
