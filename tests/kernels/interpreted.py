"""A pytest plug-in that runs the Triton backend on the CPU, under Triton's interpreter.

pytest -p tests.kernels.interpreted tests/kernels -k triton_on_cpu
"""

import os

import pytest

os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def tall_tiles(monkeypatch):
    """The interpreter's time goes by the number of programs, so each takes about half of the rows."""
    from dynquant_hf.kernels.triton import launch

    for name in ("matvec_tile", "matmul_tile", "dequantize_tile", "unrotate_tile"):

        def tall(layout, choose=getattr(launch, name)):  # noqa: B008
            tile = choose(layout)
            rows = min(1 << (layout.out_features.bit_length() - 1), 2**13 // tile.blocks)
            return tile._replace(rows=max(tile.rows, rows))

        monkeypatch.setattr(launch, name, tall)
