"""What the user asked for, as the planner takes it."""

from dataclasses import dataclass, field
from typing import Any

from dynquant_hf.calibrate.source import OwnText, Source

DEFAULT_BITS = 4.25
# Saved in place of the user's calibration data, which may be private.
USER_DATA = "<user data>"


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
    encoding: str = "affine"

    def options(self) -> dict[str, Any]:
        """The arguments of `DynQuantConfig` that ask for this, as they can be stored."""
        return {
            "target_bits": None if self.target_bits is None else float(self.target_bits),
            "max_size": self.max_bytes,
            "bits": self.bits,
            "group_size": self.group_size,
            "calibration": self.calibration and ("auto" if self.calibration == OwnText() else USER_DATA),
            "effort": self.effort,
            "quantize_embeddings": self.quantize_embeddings,
            "modules_to_not_convert": list(self.skip) or None,
            "overrides": dict(self.overrides) or None,
            "portable": self.portable,
        } | ({} if self.encoding == "affine" else {"encoding": self.encoding})  # earlier releases do not know it
