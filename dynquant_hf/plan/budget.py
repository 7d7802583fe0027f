"""From the user's ceiling to bytes of packed tensors, and from priced options to one layout for each layer."""

import math
from collections.abc import Collection

from transformers import PreTrainedModel

from dynquant_hf.format import Layout
from dynquant_hf.plan.allocate import allocate
from dynquant_hf.plan.price import Option, layouts_for
from dynquant_hf.plan.request import Request
from dynquant_hf.plan.select import Target, matches


def float_bytes(model: PreTrainedModel, targets: list[Target]) -> int:
    """What the skeleton's other tensors will take, tied ones counted once."""
    gone = {f"{name}.weight" for target in targets for name in (target.name, *target.tied)}
    gone |= {target.key for target in targets} | model.all_tied_weights_keys.keys()
    upcast = model._get_dtype_plan(model.config.dtype)
    return sum(
        tensor.numel() * (4 if any(matches(pattern, key) for pattern in upcast) else tensor.element_size())
        for key, tensor in (*model.named_parameters(), *model.named_buffers())
        if key not in gone
    )


def packed_budget(model: PreTrainedModel, targets: list[Target], request: Request) -> int | None:
    """The ceiling on packed bytes; None with a fixed width. Raises at once if nothing can meet it."""
    for pattern in request.overrides:
        if not any(matches(pattern, name) for target in targets for name in (target.name, *target.tied)):
            raise ValueError(
                f"overrides has {pattern!r}, which matches no layer that is packed. A pattern covers whole parts of "
                f"a name such as {targets[0].name!r}; embeddings and the head need quantize_embeddings=True."
            )
    smallest = sum(min(layout.nbytes for layout in layouts_for(target, request)) for target in targets)
    weights = sum(target.numel for target in targets)
    given = " with these overrides" if request.overrides else ""
    if request.target_bits is not None:
        budget = math.floor(request.target_bits * weights / 8)
        if budget < smallest:
            least = math.ceil(8000 * smallest / weights) / 1000
            raise ValueError(
                f"target_bits={request.target_bits} cannot be met{given}: the smallest possible is target_bits={least}."
            )
        return budget
    if request.max_bytes is not None:
        rest = float_bytes(model, targets)
        if request.max_bytes < smallest + rest:
            hint = "" if request.quantize_embeddings else " quantize_embeddings=True may allow less."
            raise ValueError(
                f"max_size={request.max_bytes} bytes cannot be met{given}: the smallest possible is "
                f"max_size={smallest + rest} ({(smallest + rest) / 1e6:.1f}MB), of which {rest} bytes stay float.{hint}"
            )
        return request.max_bytes - rest
    return None


def choose_layouts(
    options: dict[str, list[Option]], measured: Collection[str], budget: int | None
) -> dict[str, Layout]:
    """Measured losses and relative errors have no common unit, so each kind of layer shares out its own bytes.

    With no budget the width is fixed, and groups are chosen within the bytes that groups of 64 would take.
    """
    layouts: dict[str, Layout] = {}
    kinds = [names for known in (False, True) if (names := [name for name in options if (name in measured) == known])]

    def total(names: list[str]) -> int:
        return sum(min(option.layout.nbytes for option in options[name]) for name in names)

    def numel(names: list[str]) -> int:
        return sum(options[name][0].layout.numel for name in names)

    for index, names in enumerate(kinds):
        later = [name for others in kinds[index + 1 :] for name in others]
        if budget is None:
            share = sum(min(options[name], key=lambda o: abs(o.layout.group_size - 64)).layout.nbytes for name in names)
        else:
            spare = budget - total(names) - total(later)
            share = total(names) + spare * numel(names) // numel(names + later)
        picks = allocate([[(option.layout.nbytes, option.loss) for option in options[name]] for name in names], share)
        layouts |= {name: options[name][pick].layout for name, pick in zip(names, picks, strict=True)}
        if budget is not None:
            budget -= sum(layouts[name].nbytes for name in names)
    return layouts
