"""AWQ's GEMM layout."""

import torch
from torch import Tensor

from dynquant_hf.interop.reader import ForeignMatrix, Reader, Source, stream_words, unpack_stream

_BITS = 4


class AwqReader(Reader):
    title = "AWQ"
    tensor_names = ("qweight", "scales", "qzeros")
    row_dim = 1

    def check_config(self) -> None:
        config = self.config
        for field in ("version", "format", "checkpoint_format"):
            self.check_field(field, str(config.get(field) or "gemm").lower(), ("gemm",))
        if config.get("backend") == "llm-awq":
            self.check_field("backend", config["backend"], ("autoawq",))
        # The second names are those of quant_config.json.
        self.check_field("bits", config.get("bits", config.get("w_bit")), (_BITS,))
        self.group_size = config.get("group_size", config.get("q_group_size"))
        self.check_group_size("group_size", self.group_size)

    def read(self, source: Source) -> ForeignMatrix:
        name, rows, given = source.name, self.rows(source.name), f"group_size={self.group_size}"
        groups, width = source.groups(self.group_size), stream_words(rows, _BITS)
        words = self.tensor(f"{name}.qweight", [torch.int32], (source.columns, width))
        scale = self.floats(f"{name}.scales", (groups, width * 8), given)
        zero = _unpack(self.tensor(f"{name}.qzeros", [torch.int32], (groups, width), given))
        if not self.config.get("zero_point", True) and (zero != 2 ** (_BITS - 1)).any():
            raise ValueError(
                f"quantization_config.zero_point is false, but {name}.qzeros holds asymmetric zero points. "
                "The config belongs to other weights."
            )
        return ForeignMatrix(
            _BITS,
            self.group_size,
            lambda run, device: _unpack(words[:, run.start // 8 : run.stop // 8].to(device)),
            scale.T,
            zero=zero,
        )


def _unpack(words: Tensor) -> Tensor:
    """`[n, rows / 8]` to `[rows, n]`. A word holds its four even rows, then its four odd ones."""
    values = unpack_stream(words, _BITS, words.shape[1] * 8)
    return values.unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)
