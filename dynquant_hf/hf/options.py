"""Options passed for a checkpoint that is already quantized: each must be its default, or already true."""

from collections.abc import Mapping
from typing import Any

from dynquant_hf.format import Layout
from dynquant_hf.hf.config import DEFAULT_BITS, OPTIONS, DynQuantConfig
from dynquant_hf.nn.naming import matches


def check_options(config: DynQuantConfig, layouts: Mapping[str, Layout], made_with: Mapping[str, Any]) -> None:
    """`made_with` holds the options that are known to describe the checkpoint."""
    request, asked, defaults = config._request(), config.to_dict(), DynQuantConfig().to_dict()

    def widths(pattern: str) -> set[int]:
        return {layout.bits for name, layout in layouts.items() if matches(pattern, name)}

    overridden = {name for name in layouts if any(matches(pattern, name) for pattern in request.overrides)}
    true = {
        "target_bits": request.target_bits is None or (config._default_size and request.target_bits == DEFAULT_BITS),
        "bits": all(layout.bits == request.bits for name, layout in layouts.items() if name not in overridden),
        "group_size": all(layout.group_size == request.group_size for layout in layouts.values()),
        "modules_to_not_convert": not any(map(widths, request.skip)),
        "overrides": all(widths(pattern) == {bits} for pattern, bits in request.overrides.items()),
        "backend": True,
    }
    for name in OPTIONS:
        if true.get(name) or (name != "target_bits" and asked[name] == defaults[name]):
            continue
        if name not in made_with or _plain(asked[name]) != _plain(made_with[name]):
            has = ", ".join(map(str, sorted(widths("*"))))
            raise ValueError(
                f"{name}={asked[name]!r} cannot apply: the checkpoint is already quantized, to {has} bits, and is "
                f"loaded as it is. Leave {name} out, or pass it with the float model."
            )


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
