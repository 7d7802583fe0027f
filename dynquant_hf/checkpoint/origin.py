"""Where a model was loaded from and with which options, so that later reads find the same files."""

import os
import re
import warnings
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

#: The keyword arguments of the `from_pretrained` call in progress. transformers shows a quantizer none of them.
LOAD_ARGUMENTS: ContextVar[Mapping[str, Any]] = ContextVar("load_arguments")
_ATTRIBUTE = "dynquant_origin"
_ACCESS = ("cache_dir", "local_files_only", "proxies", "token")
_SECRET = ("proxies", "token")  # a proxy's address may hold a password
_DRAFT_HEAD = re.compile(r"(^|[._])(mtp|nextn)[._]")
_DRAFT_LAYERS = ("num_mtp_layers", "num_nextn_predict_layers")


@dataclass(frozen=True)
class Origin:
    """It lives in memory only. A copy of the model shares it, and a pickle gets it without the credentials."""

    #: A Hub name, or an absolute path.
    name: str
    #: How the user reaches the Hub, which holds for any repository.
    access: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: The commit that was read, for a Hub name.
    revision: str | None = None
    subfolder: str = ""
    variant: str | None = None
    key_mapping: Mapping[str, str] | None = None
    disable_mmap: bool | None = None
    trust_remote_code: bool | None = None
    #: The stored tensors of a multi-token prediction head, which transformers leaves out of the model.
    draft_head: tuple[str, ...] = ()
    #: The checkpoint's `quantization_config`, if its weights are decoded from a format such as FP8.
    rounding: Mapping[str, Any] | None = field(default=None, repr=False)

    @property
    def download(self) -> dict[str, Any]:
        """The arguments with which transformers finds the files beside the weights."""
        return {**self.access, "revision": self.revision, "subfolder": self.subfolder}

    def attach(self, model: PreTrainedModel) -> None:
        setattr(model, _ATTRIBUTE, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"access": {key: value for key, value in self.access.items() if key not in _SECRET}}


def origin_of(model: Any) -> Origin:
    """Of a model that we did not load, only the name is known."""
    origin = getattr(model, _ATTRIBUTE, None)
    return origin or Origin(str(model.name_or_path), revision=getattr(model.config, "_commit_hash", None))


def forget_origin(model: PreTrainedModel) -> None:
    if hasattr(model, _ATTRIBUTE):
        delattr(model, _ATTRIBUTE)


def record_origin(model: PreTrainedModel, files: list[str], stored: Collection[str]) -> None:
    """Call this while `model` loads from `files`, which hold the tensors called `stored`."""
    given, name = LOAD_ARGUMENTS.get({}), str(model.name_or_path)
    access = {key: given[key] for key in _ACCESS if given.get(key) is not None}
    if "cache_dir" in access:  # the working directory may change
        access["cache_dir"] = os.path.abspath(os.path.expanduser(access["cache_dir"]))
    origin = Origin(
        name,
        access,
        subfolder=given.get("subfolder") or "",
        draft_head=_draft_head(model, stored),
        **{key: given.get(key) for key in ("variant", "key_mapping", "disable_mmap", "trust_remote_code")},
    )
    if os.path.exists(name):
        origin = replace(origin, name=os.path.abspath(name))
    elif files and "snapshots" in (parts := Path(files[0]).parts):  # a branch may have moved by the next read
        origin = replace(origin, revision=parts[len(parts) - parts[::-1].index("snapshots")])
    origin.attach(model)


def _draft_head(model: PreTrainedModel, stored: Collection[str]) -> tuple[str, ...]:
    """Checkpoints either name the head, or store it as more blocks after the last."""
    if any(map(_DRAFT_HEAD.search, model.state_dict())):
        return ()
    config = model.config.get_text_config()
    count = next(filter(None, (getattr(config, name, None) for name in _DRAFT_LAYERS)), 0)
    blocks = tuple(f"model.layers.{config.num_hidden_layers + index}." for index in range(count))
    blocks += tuple(block.replace("model.", "model.language_model.") for block in blocks)
    return tuple(key for key in stored if _DRAFT_HEAD.search(key) or key.startswith(blocks))


def warn_of_lost_draft_head(model: PreTrainedModel) -> None:
    if keys := origin_of(model).draft_head:
        warnings.warn(
            f"The checkpoint's multi-token prediction (MTP) head is not saved: transformers does not load its "
            f"{len(keys)} tensors, such as {min(keys)}, into the model. The saved model generates as usual, but for "
            "speculative decoding with that head, as by use_mtp=True, load the original checkpoint.",
            stacklevel=1,
        )
