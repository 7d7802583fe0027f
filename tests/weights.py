"""Random packed weights that use every field of the format."""

import torch

from dynquant_hf.format import Layout, PackedWeight, grid, trellis


def random_packed(layout: Layout, seed=0, device="cpu") -> PackedWeight:
    """Random bits everywhere, padding included, with scales that give weights of about 0.02."""
    generator = torch.Generator(device).manual_seed(seed)

    def uniform(low, high, *shape):
        return torch.empty(shape, device=device).uniform_(low, high, generator=generator)

    codes = torch.empty(layout.tensor_specs()["codes"][0], dtype=torch.int32, device=device)
    codes.view(torch.uint8).random_(0, 256, generator=generator)
    if layout.encoding == trellis.NAME:
        columns = layout.experts * layout.in_features
        scales = uniform(1e-4, 4e-4, layout.rows), uniform(0.25, 1, columns) * uniform(-1, 1, columns).sign()
        return PackedWeight(layout, codes, *map(grid.encode_bfloat16, scales))
    shape, half = (layout.rows, layout.groups_per_row), 2 ** (layout.bits - 1)
    scale, centre = 2 ** uniform(-8, 0, *shape), uniform(-half, half, *shape) * uniform(0, 1, *shape)
    if layout.wide:
        scale = scale * uniform(-0.2, 1, *shape).sign()
    columns = (layout.experts, layout.in_features)
    return PackedWeight(
        layout,
        codes,
        grid.encode_groups(scale, centre, layout.bits, layout.wide),
        grid.encode_bfloat16(uniform(0.05, 0.2, layout.rows) / half),
        grid.encode_bfloat16(uniform(0.25, 1, *columns).flatten()) if layout.has_col_scale else None,
        uniform(0, 1, *columns).argsort(dim=1).int().flatten() if layout.has_perm else None,
    )


def decoded(weight: PackedWeight) -> torch.Tensor:
    return weight.decode(torch.arange(weight.layout.rows, device=weight.device))


def relative_error(actual, expected) -> float:
    expected = expected.detach().double()
    return float((actual.detach().to(expected) - expected).norm() / expected.norm())
