"""The layers that serving engines run as one product, and that `portable=True` therefore stores in one scheme."""

from dynquant_hf.nn.target import Target

# Engines fuse by name, whatever a model's code does, so inspection cannot replace this list.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)


def fused_sets(targets: list[Target]) -> list[list[Target]]:
    """Every target, in sets. All expert banks form one, because transformers reads them with a single scheme."""
    sets: dict[object, list[Target]] = {}
    for target in targets:
        parent, _, leaf = target.name.rpartition(".")
        siblings = next((names for names in _SIBLINGS if leaf in names), leaf)
        sets.setdefault("banks" if target.key == target.name else (parent, siblings), []).append(target)
    return list(sets.values())
