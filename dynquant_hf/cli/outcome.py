"""What a command hands back to be printed."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    #: Printed for `--json`, or if there is no text.
    data: dict[str, Any]
    text: str | None
    ok: bool = True
