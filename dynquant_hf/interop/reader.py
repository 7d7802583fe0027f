"""What a reader of another format does, and the checks that all of them need. A checkpoint is untrusted."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from dynquant_hf.format.layout import BLOCK, check_choice

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class ForeignMatrix:
    """`W[n, k] = (code[n, k] - zero[n, g]) * scale[n, g] + offset[n, g]`, with g the group of column k."""

    bits: int
    group_size: int
    #: Unpacks a run of rows, which starts at a multiple of 32, to uint8 `[rows, K]` on the given device.
    codes: Callable[[slice, torch.device], Tensor]
    scale: Tensor
    zero: Tensor | None = None
    offset: Tensor | None = None
    #: The columns in order of their groups, if that is not their own order.
    order: Tensor | None = None


@dataclass(frozen=True)
class Source:
    """A quantized module of the checkpoint, with what the model knows of it."""

    name: str  # in the checkpoint
    model_name: str  # a config's patterns may use either
    columns: int
    is_embedding: bool = False

    def groups(self, group_size: int) -> int:
        return 1 if group_size == -1 else -(-self.columns // group_size)


class Reader:
    """`stored` maps each name in the checkpoint to something that gives the tensor when indexed with `[...]`."""

    title: ClassVar[str]
    #: The tensors of a module: its codes, its scales, then any others.
    tensor_names: ClassVar[tuple[str, ...]]
    #: The dimension of the scales that counts rows.
    row_dim: ClassVar[int] = 0
    #: Whether a `Conv1D` is stored like a linear layer, and not as its float weight is.
    outputs_first: ClassVar[bool] = True
    integer_zeros: ClassVar[bool] = True

    def __init__(self, config: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
        self.config, self.stored = config, stored
        self.check_config()

    def check_config(self) -> None:
        """Raise for a variant of the format that this reader would misread."""
        raise NotImplementedError

    def read(self, source: Source) -> ForeignMatrix:
        """Checks every tensor of the module, but leaves its codes unread."""
        raise NotImplementedError

    def modules(self) -> list[str]:
        suffix = f".{self.tensor_names[0]}"
        return [key.removesuffix(suffix) for key in self.stored if key.endswith(suffix)]

    def rows(self, name: str) -> int:
        return self.tensor(f"{name}.{self.tensor_names[1]}", FLOATS, (None, None)).shape[self.row_dim]

    def tensor(self, key: str, dtypes: Sequence[torch.dtype], shape: Sequence[int | None], given: str = "") -> Tensor:
        """`None` in `shape` is any size; `given` names the settings that the shape follows from."""
        if key not in self.stored:
            raise ValueError(f"The checkpoint lacks the tensor {key}; download the model again.")
        tensor = self.stored[key][...]
        fits = tensor.dim() == len(shape) and all(
            want in (None, got) for want, got in zip(shape, tensor.shape, strict=True)
        )
        if not fits or tensor.dtype not in dtypes or not tensor.numel():
            raise ValueError(
                f"{key} is {tensor.dtype} {list(tensor.shape)}, but {self.title}{given and ' with '}{given} needs "
                f"{' or '.join(map(str, dtypes))} [{', '.join(str(size or 'any') for size in shape)}]. The checkpoint "
                "is damaged, or its config belongs to other weights."
            )
        return tensor

    def floats(self, key: str, shape: Sequence[int | None], given: str) -> Tensor:
        tensor = self.tensor(key, FLOATS, shape, given).float()
        if not tensor.isfinite().all():
            raise ValueError(f"{key} holds NaN or infinity; the checkpoint is damaged.")
        return tensor

    def column_order(self, key: str, columns: int, group_size: int) -> Tensor | None:
        """From a tensor that gives each column's group."""
        groups = self.tensor(key, (torch.int32, torch.int64), (columns,))
        plain = torch.arange(columns) // (columns if group_size == -1 else group_size)
        ordered, order = groups.sort(stable=True)
        if (ordered != plain).any():
            raise ValueError(
                f"{key} must give each of the groups 0 to {int(plain[-1])} its group_size={group_size} columns, but it "
                f"runs from {int(ordered[0])} to {int(ordered[-1])} and its largest group has "
                f"{int(groups.unique(return_counts=True)[1].max())}. The checkpoint is damaged."
            )
        return order if (groups != plain).any() else None

    def check_field(self, name: str, value: object, choices: Sequence[object]) -> None:
        check_choice(f"quantization_config.{name}", value, choices)

    def check_unset(self, name: str, value: object, meaning: str) -> None:
        if value:
            field = f"quantization_config.{name}={value!r:.120}"
            raise ValueError(f"{field} is not supported: {meaning}. Quantize the float model instead.")

    def check_group_size(self, name: str, value: Any) -> None:
        if type(value) is not int or not (value == -1 or (value > 0 and value % BLOCK == 0)):
            raise ValueError(
                f"quantization_config.{name}={value!r} is not supported; it must be a multiple of {BLOCK}, or -1."
            )

    def check_table(self, name: str, value: Any) -> Mapping[str, Any]:
        if not isinstance(value, Mapping):
            raise ValueError(f"quantization_config.{name} must be a table, not {value!r:.80}.")
        return value

    def compile_pattern(self, name: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise ValueError(
                f"quantization_config.{name} has {pattern!r}, which is no regular expression: {error}."
            ) from None


def stream_words(count: int, bits: int, word_bits: int = 32) -> int:
    return -(-count * bits // word_bits)


def unpack_stream(words: Tensor, bits: int, count: int) -> Tensor:
    """Integer words `[rows, n]` of any size to uint8 `[rows, count]`. Value i starts at bit `i * bits`, low first."""
    runs = -(-count // 8)  # eight values fill a whole number of bytes
    stored = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    stored = pad(stored, (0, runs * bits - stored.shape[1])).unflatten(1, (runs, bits))
    values = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        value = stored[..., byte] >> shift
        if shift + bits > 8:
            value |= stored[..., byte + 1] << (8 - shift)
        values.append(value & (2**bits - 1))
    return torch.stack(values, dim=2).flatten(1)[:, :count]


def pack_stream(values: Tensor, bits: int) -> Tensor:
    """uint8 `[rows, count]`, each below `2**bits`, to int32 words."""
    rows, count = values.shape
    runs = pad(values, (0, -count % 32)).unflatten(1, (-1, 8))
    stored = values.new_zeros(rows, runs.shape[1], bits)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        stored[..., byte] |= runs[..., index] << shift
        if shift + bits > 8:
            stored[..., byte + 1] |= runs[..., index] >> (8 - shift)
    return stored.flatten(1).view(torch.int32)[:, : stream_words(count, bits)].contiguous()
