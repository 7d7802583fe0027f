"""A decoder as data. Its tensors are the model's own, so a description is true only until the model is changed."""

from dataclasses import dataclass

from torch import nn

from dynquant_hf.kernels.step import Gate, Matrix, Norm


@dataclass(frozen=True)
class Attention:
    projections: tuple[Matrix, ...]  # of queries, keys and values, joined or apart
    output: Matrix
    scale: float
    cap: float
    #: That of the model's mask, or 0. A cache may forget tokens too.
    window: int
    query_norm: Norm | None
    key_norm: Norm | None
    #: The arguments after the positions with which the rotary module gives this block's table; None for no rotation.
    rotary: tuple[str, ...] | None


@dataclass(frozen=True)
class Router:
    matrix: Matrix
    slots: int
    normalised: bool


@dataclass(frozen=True)
class Mlp:
    inner: tuple[Matrix, ...]  # the gate and the up projection, joined or apart
    output: Matrix
    gate: Gate
    #: With a router, the matrices are banks of experts.
    router: Router | None = None


@dataclass(frozen=True)
class Block:
    """Each half adds `factor * after(half(before(hidden)))` to the hidden state."""

    before_attention: Norm
    attention: Attention
    after_attention: Norm | None
    before_mlp: Norm
    mlp: Mlp
    after_mlp: Norm | None
    factor: float


@dataclass(frozen=True)
class Decoder:
    embedding: nn.Module
    embedding_factor: float
    rotary: nn.Module
    blocks: tuple[Block, ...]
    norm: Norm
    head: nn.Module
    #: None if the head is of a kind that only its own module can run.
    head_matrix: Matrix | None
    logit_divisor: float
    logit_cap: float
    #: What a comparison with the model's own forward pass holds for: its code and settings, but not its weights.
    signature: tuple[object, ...]
