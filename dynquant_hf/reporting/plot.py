"""The map of widths: a column for each layer, a row for each projection."""

import math
import re
from typing import Any

from dynquant_hf.format import WIDTHS


def plot_widths(widths: dict[str, int], title: str) -> Any:
    try:
        from matplotlib import colormaps, colors, pyplot, ticker
    except ImportError:
        raise ImportError("Plotting needs matplotlib: pip install matplotlib") from None

    rows = {label: {index: widths[name] for index, name in row.items()} for label, row in width_rows(widths).items()}
    count = 1 + max(index for row in rows.values() for index in row)
    cells = [
        [WIDTHS.index(row[index]) if index in row else math.nan for index in range(count)] for row in rows.values()
    ]
    figure, axes = pyplot.subplots(figsize=(min(16, max(7, 3 + count / 4)), 1.6 + len(rows) / 3), layout="constrained")
    palette = colors.ListedColormap(colormaps["viridis"].resampled(len(WIDTHS))(range(len(WIDTHS))))
    image = axes.imshow(cells, cmap=palette, vmin=-0.5, vmax=len(WIDTHS) - 0.5, aspect="auto")
    if count <= 64:
        for y, row in enumerate(rows.values()):
            for x, bits in row.items():
                axes.text(x, y, str(bits), ha="center", va="center", fontsize=8, color="white" if bits < 5 else "black")
    axes.set_yticks(range(len(rows)), [name.replace("$", r"\$") for name in rows])
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.set_xlabel("Layer")
    axes.set_title(title, wrap=True)
    figure.colorbar(image, label="Bits").set_ticks(range(len(WIDTHS)), labels=list(map(str, WIDTHS)))
    pyplot.close(figure)  # a notebook would otherwise show it twice
    return figure


def width_rows(widths: dict[str, int]) -> dict[str, dict[int, str]]:
    """Names by projection and layer number. The path to the layers is kept only if there are several stacks."""
    found = {name: re.fullmatch(r"(.*?)\.(\d+)\.(.+)", name) for name in widths}
    stacks = {match[1] for match in found.values() if match}
    rows: dict[str, dict[int, str]] = {}
    for name, match in found.items():
        label = name if not match else match[3] if len(stacks) == 1 else f"{match[1]}: {match[3]}"
        rows.setdefault(label, {})[int(match[2]) if match else 0] = name
    return rows
