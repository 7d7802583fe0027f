"""JSON files of settings."""

import json
from pathlib import Path
from typing import Any


def read_table(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}); download it again.") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a table of settings, not {settings!r:.80}.")
    return settings
