"""What the user asked for, as the planner takes it."""

from dataclasses import dataclass, field

from dynquant_hf.calibrate.source import Source


@dataclass(frozen=True)
class Request:
    """The validated options of `DynQuantConfig`. Exactly one of the first three is set."""

    target_bits: float | None = None
    max_bytes: int | None = None
    bits: int | None = None
    group_size: int | None = None
    calibration: Source = None
    effort: str = "fast"
    quantize_embeddings: bool = False
    skip: tuple[str, ...] = ()
    overrides: dict[str, int] = field(default_factory=dict)
    portable: bool = False
    backend: str = "auto"
