"""The part of a saved `quantization_config` that describes the checkpoint, as opposed to the user's options."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from dynquant_hf.format import ENCODINGS, FORMAT_VERSION, Layout

MAX_MODULES = 2**20
_KEYS = ("format_version", "modules", "errors", "kept_float", "source")
#: For each older format version, the function that restates its saved keys in the next version.
UPGRADES: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: dict}  # version 2 only adds an encoding


@dataclass
class Manifest:
    modules: dict[str, Layout]
    #: Each module's relative error when it was fitted, and why each other matrix stayed float. Only reported.
    errors: dict[str, float] = field(default_factory=dict)
    kept_float: dict[str, str] = field(default_factory=dict)
    #: The float checkpoint that the weights came from: see `checkpoint.source`. A local path is not saved.
    source: dict[str, str] = field(default_factory=dict)
    #: The modules that are most to blame, if the load found the model far from its source. Only reported.
    flagged: tuple[str, ...] = ()
    #: Modules that were packed and have since become float. Only reported, and not saved.
    unpacked: frozenset[str] = frozenset()
    #: The config's fields as the model's last save wrote them, where that differs from the model in memory.
    last_saved: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        name = self.source.get("name", "")
        local = PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute()
        source = {key: value for key, value in self.source.items() if key != "name" or not local}
        return {
            "format_version": _version_for(self.modules),
            "modules": {name: layout.to_dict() for name, layout in self.modules.items()},
            "errors": dict(self.errors),
            "kept_float": dict(self.kept_float),
            # Version 0.1.0 refuses a key that it does not know, but not one within this table.
            "source": source | ({"flagged": " ".join(self.flagged)} if self.flagged else {}),
        }

    @classmethod
    def take_from(cls, config: dict[str, Any]) -> "Manifest | None":
        """Remove and check the manifest's keys. None if there are none: the dictionary holds options only."""
        saved = {key: config.pop(key) for key in _KEYS if key in config}
        if not saved:
            return None
        stated: Any = saved.get("format_version")
        version = stated
        while type(version) is int and version in UPGRADES:
            saved, version = UPGRADES[version](saved), version + 1
        if type(version) is not int or version != FORMAT_VERSION:
            raise ValueError(
                f"quantization_config has format_version={version!r}, but this dynquant-hf reads versions 1 to "
                f"{FORMAT_VERSION}. If the model is newer, upgrade dynquant-hf."
            )
        modules = {}
        for name, record in _table(saved, "modules", dict, required=True).items():
            try:
                modules[name] = Layout.from_dict(record)
            except ValueError as error:
                raise ValueError(f"quantization_config.modules[{name!r}]: {error}") from None
        if (needed := _version_for(modules)) > max(stated, 1):
            raise ValueError(f"quantization_config has format_version={stated}, but its modules need version {needed}.")
        source = dict(_table(saved, "source", str))
        flagged = tuple(source.pop("flagged", "").split())
        return cls(modules, _table(saved, "errors", float), _table(saved, "kept_float", str), source, flagged)


def _version_for(modules: dict[str, Layout]) -> int:
    return max((ENCODINGS[layout.encoding].FORMAT_VERSION for layout in modules.values()), default=1)


def manifest_of(config: object) -> Manifest | None:
    """The manifest in a transformers model config, or None if we did not quantize that model."""
    return getattr(getattr(config, "quantization_config", None), "_manifest", None)


def abridged(config: dict[str, Any]) -> dict[str, Any]:
    """A saved `quantization_config` for printing, with only the length of each table and no checksums."""
    if isinstance(source := config.get("source"), dict):
        config = config | {"source": source | {key: "<not shown>" for key in source if key.endswith("checksums")}}
    tables = [key for key in _KEYS if key != "source" and isinstance(config.get(key), dict) and config[key]]
    return config | {key: f"<{len(config[key])} not shown; see dynquant_hf.report(model)>" for key in tables}


def _table(saved: dict[str, Any], key: str, kind: type, required: bool = False) -> dict[str, Any]:
    table = saved.get(key, None if required else {})
    if not isinstance(table, dict) or len(table) > MAX_MODULES or (required and not table):
        raise ValueError(f"quantization_config.{key} must be a table of 1 to {MAX_MODULES} names, not {table!r:.80}.")
    for name, value in table.items():
        if not isinstance(name, str) or not isinstance(value, kind):
            raise ValueError(f"quantization_config.{key}[{name!r}] must be a {kind.__name__}, not {value!r:.80}.")
    return table
