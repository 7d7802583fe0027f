"""The user's options, and what a saved model records."""

import copy
import difflib
import inspect
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from dynquant_hf.calibrate.source import OwnText, parse_source
from dynquant_hf.format import GROUP_SIZES, WIDTHS, Layout, trellis
from dynquant_hf.format.layout import check_choice
from dynquant_hf.format.manifest import Manifest
from dynquant_hf.kernels import registry
from dynquant_hf.nn.naming import matches
from dynquant_hf.patches.transformers import QUANT_METHOD
from dynquant_hf.plan.recipe import Recipe
from dynquant_hf.plan.request import DEFAULT_BITS, USER_DATA, Request

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
# What to do in place of each option of BitsAndBytesConfig, by the start of its name.
_BITSANDBYTES = {
    "load_in_8bit": "Use bits=8 instead.",
    "llm_int8_skip_modules": "Use modules_to_not_convert instead.",
    "bnb_4bit_compute_dtype": "Leave it out, and pass that dtype to from_pretrained.",
    "load_in_4bit": "Leave it out; the default is 4.25 bits.",
    "bnb_4bit_": "Leave it out.",
    "llm_int8_": "Leave it out.",
}


class DynQuantConfig(QuantizationConfigMixin):
    """Quantizes a model as `from_pretrained` loads it, and chooses each layer's width to fit a size.

    Give at most one of `target_bits`, `max_size` and `bits`.

    Args:
        target_bits: The most bits to store per quantized weight, scales included. The default is 4.25.
        max_size: The largest size of the whole model, in bytes or as text such as "3.5GB".
        bits: One width for every layer, which is 2, 3, 4, 5, 6 or 8.
        group_size: How many weights share a scale: 32, 64, 128, or -1 for a whole row. None chooses per layer.
        calibration: The data that shows which weights matter. With "auto" the model makes up its own, and None
            uses the weights alone. You can also give texts, chat messages, token ids, a Dataset, a .txt, .jsonl or .csv
            file, batches from the model's processor, or a folder written by `DynQuantCallback`.
        effort: "fast" is the default. "best" takes longer, and refits each layer with GPTQ-style error feedback.
        quantize_embeddings: Whether to quantize the embedding table and the output head too.
        modules_to_not_convert: Name patterns of modules that stay float, beyond the default ones.
        overrides: Fixed widths by name pattern, such as `{"v_proj": 6}`. The other layers share the rest of the size.
        portable: Whether to use only what `export` can write exactly.
        encoding: "affine" loads and runs fastest. "trellis" halves the KL divergence, and takes longer.
        backend: The name of the kernels to run, or "auto". It is not saved with the model.

    Example:
        config = DynQuantConfig(target_bits=3.5)
        model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
    """

    #: What a load is to follow in place of planning, and what the load of a quantized model did. Neither is saved.
    _recipe: Recipe | None = None
    _made_by: Recipe | None = None
    #: A config that was pickled before this option existed has no value of its own.
    encoding = "affine"

    def __init__(
        self,
        *,
        target_bits: float | None = None,
        max_size: int | str | None = None,
        bits: int | None = None,
        group_size: int | None = None,
        calibration: Any = "auto",
        effort: str = "fast",
        quantize_embeddings: bool = False,
        modules_to_not_convert: Sequence[str] | None = None,
        overrides: Mapping[str, int] | None = None,
        portable: bool = False,
        encoding: str = "affine",
        backend: str = "auto",
        **unknown: Any,
    ) -> None:
        for name in unknown:
            raise _no_option(name)
        target_bits, max_size, bits, group_size = map(_native, (target_bits, max_size, bits, group_size))
        self.quant_method = QUANT_METHOD
        self.target_bits = DEFAULT_BITS if target_bits is None and max_size is None and bits is None else target_bits
        self._default_size = target_bits is None  # a quantized checkpoint refuses only a size that was asked for
        self.max_size = max_size
        self.bits = bits
        self.group_size = group_size
        self.calibration = calibration
        self.effort = effort
        self.quantize_embeddings = quantize_embeddings
        self.modules_to_not_convert = modules_to_not_convert
        self.overrides = overrides
        self.portable = portable
        self.encoding = encoding
        self.backend = backend
        #: Set on the config of a quantized model, never on the one that the user passed.
        self._manifest: Manifest | None = None
        self._request()

    @classmethod
    def _from_recipe(cls, recipe: Recipe, *, calibration: Any = None, backend: str = "auto") -> "DynQuantConfig":
        """A config that rebuilds the model of `recipe`. `calibration` is used only if the recipe `needs_data`."""
        config = cls(**recipe.options, backend=backend)
        if recipe.needs_data and calibration is not None:
            config.calibration = calibration
        config._recipe = recipe
        return config

    def _request(self) -> Request:
        """The options, checked. Attributes may have been changed since `__init__`."""
        if stray := vars(self).keys() - {*OPTIONS, "quant_method", "_manifest", "_default_size", "_recipe", "_made_by"}:
            raise _no_option(min(stray))
        sizes = {
            name: value for name in ("target_bits", "max_size", "bits") if (value := getattr(self, name)) is not None
        }
        if len(sizes) != 1:
            raise ValueError(f"Give one of target_bits, max_size and bits, not {sizes}.")
        ceiling = self.target_bits
        if ceiling is not None and (
            isinstance(ceiling, bool) or not isinstance(ceiling, int | float) or not 2 <= ceiling <= 16
        ):
            raise ValueError(
                f"target_bits={ceiling!r} is not supported; give a number from 2 to 16. The smallest possible is a "
                "little over 2, depending on the model."
            )
        if isinstance(self.bits, float) and 2 < self.bits < 16 and not self.bits.is_integer():
            raise ValueError(f"bits={self.bits} is no whole width. For that average, pass target_bits={self.bits}.")
        check_choice("bits", self.bits, (*WIDTHS, None))
        check_choice("group_size", self.group_size, (*GROUP_SIZES, None))
        check_choice("effort", self.effort, ("fast", "best"))
        check_choice("quantize_embeddings", self.quantize_embeddings, (False, True))
        check_choice("portable", self.portable, (False, True))
        check_choice("encoding", self.encoding, ("affine", trellis.NAME))
        for name, is_affine, reason in (
            ("bits", self.bits not in (None, *trellis.WIDTHS), f"has at most {max(trellis.WIDTHS)} bits"),
            ("group_size", self.group_size, "has no groups"),
            ("portable", self.portable, "runs in no other library"),
        ):
            if is_affine and self.encoding == trellis.NAME:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} needs the affine encoding, because encoding='trellis' {reason}. "
                    "Leave out one of the two options."
                )
        registry.check_name(self.backend)
        skip = () if self.modules_to_not_convert is None else self.modules_to_not_convert
        if not isinstance(skip, list | tuple) or not all(isinstance(name, str) and name for name in skip):
            raise TypeError(f"modules_to_not_convert={skip!r} must be a list of module names, such as ['mlp.gate'].")
        overrides = {} if self.overrides is None else self.overrides
        if not isinstance(overrides, Mapping) or not all(isinstance(name, str) and name for name in overrides):
            raise TypeError(f"overrides={overrides!r} must map module names to widths, such as {{'v_proj': 6}}.")
        for pattern, width in overrides.items():
            check_choice(f"overrides[{pattern!r}]", width, WIDTHS)
        return Request(
            target_bits=ceiling,
            max_bytes=None if self.max_size is None else _parse_size(self.max_size),
            bits=self.bits,
            group_size=self.group_size,
            calibration=parse_source(self.calibration),
            effort=self.effort,
            quantize_embeddings=self.quantize_embeddings,
            skip=tuple(skip),
            overrides=dict(overrides),
            portable=self.portable,
            backend=self.backend,
            encoding=self.encoding,
        )

    def to_dict(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in OPTIONS if name != "backend"}
        if self.encoding == "affine":  # earlier releases refuse an option that they do not know
            del options["encoding"]
        if parse_source(self.calibration) not in (None, OwnText()):
            options["calibration"] = USER_DATA
        options["overrides"] = None if self.overrides is None else dict(self.overrides)
        return {"quant_method": QUANT_METHOD, **options, **(self._manifest.to_dict() if self._manifest else {})}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        fields = {name: value for name, value in config_dict.items() if name != "quant_method"}
        manifest = Manifest.take_from(fields)
        config = cls(**fields | {name: kwargs.pop(name) for name in OPTIONS if name in kwargs})
        config._manifest = manifest
        return (config, kwargs) if return_unused_kwargs else config

    def __deepcopy__(self, memo: dict[int, Any]) -> "DynQuantConfig":
        """transformers copies its config freely; the calibration data may be large, or a stream."""
        twin = copy.copy(self)
        for name in (*OPTIONS, "_manifest"):
            if name != "calibration":
                setattr(twin, name, copy.deepcopy(getattr(self, name), memo))
        return twin

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DynQuantConfig) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        options = self.to_dict() | {"encoding": self.encoding, "backend": self.backend}
        return f"DynQuantConfig({', '.join(f'{name}={options[name]!r}' for name in OPTIONS)})"


OPTIONS = tuple(name for name in inspect.signature(DynQuantConfig).parameters if name != "unknown")


def _no_option(name: str) -> TypeError:
    hints = [
        *(f"It belongs to bitsandbytes. {cure}" for start, cure in _BITSANDBYTES.items() if name.startswith(start)),
        *(f"Did you mean {close!r}?" for close in difflib.get_close_matches(name, OPTIONS, n=1)),
        f"The options are {', '.join(OPTIONS)}.",
    ]
    return TypeError(f"DynQuantConfig has no option {name!r}. {hints[0]}")


def _native(value: Any) -> Any:
    """A numpy or torch scalar, as a sweep gives them, as a Python number."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _parse_size(size: object) -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]i?|)b?\s*", size.lower()) if isinstance(size, str) else None
    count = float(found[1]) * _UNITS[found[2]] if found else size
    if isinstance(count, bool) or not isinstance(count, int | float) or not 1 <= count < math.inf:
        raise ValueError(f"max_size={size!r} is not a size; give bytes, or text such as '3.5GB' or '800MiB'.")
    return int(count)


def check_options(config: DynQuantConfig, layouts: Mapping[str, Layout], made_with: Mapping[str, Any]) -> None:
    """For a quantized checkpoint, each option must be its default or already true, as those in `made_with` are."""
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
        if true.get(name) or (name != "target_bits" and asked.get(name) == defaults.get(name)):
            continue
        if name not in made_with or _plain(asked[name]) != _plain(made_with[name]):
            has = ", ".join(map(str, sorted(widths("*"))))
            raise ValueError(
                f"{name}={asked[name]!r} cannot apply: the checkpoint is already quantized, to {has} bits, and is "
                f"loaded as it is. Leave {name} out, or pass it with the float model."
            )


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
