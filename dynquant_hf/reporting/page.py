"""The parts of a report as HTML, for Jupyter. They need no plotting library, and suit light and dark themes."""

from collections.abc import Sequence
from html import escape

from dynquant_hf.reporting.plot import width_rows

# Matplotlib's viridis, as in the chart.
_COLOURS = {2: "#440154", 3: "#414487", 4: "#2a788e", 5: "#22a884", 6: "#7ad151", 8: "#fde725"}
_PLAIN = "background:none;border:none"


def facts(pairs: Sequence[tuple[str, str]]) -> str:
    style = f"{_PLAIN};padding:1px 12px 1px 0;text-align:left;vertical-align:top"
    rows = (f'<th style="{style}">{escape(name)}</th><td style="{style}">{escape(text)}</td>' for name, text in pairs)
    return _bare_table(list(rows))


def width_map(widths: dict[str, int], flagged: set[str]) -> str:
    """A column for each block and a row for each projection. A flagged layer has a red frame."""

    def label(text: object, side: str) -> str:
        return f'<td style="{_PLAIN};padding:0 4px 0 0;text-align:{side};white-space:nowrap">{escape(str(text))}</td>'

    def cell(name: str) -> str:
        bits = widths[name]
        style = f"background:{_COLOURS[bits]};color:{'#fff' if bits < 5 else '#000'};padding:1px 5px;text-align:center"
        frame = ";outline:2px solid red;outline-offset:-2px" * (name in flagged)
        return f'<td title="{escape(name)}" style="{style}{frame}">{bits}</td>'

    rows = width_rows(widths)
    blocks = range(1 + max(index for row in rows.values() for index in row))
    head = label("Bits, by block", "right") + "".join(label("" if i % 5 else i, "center") for i in blocks)
    body = (
        label(title, "right") + "".join(cell(row[i]) if i in row else label("", "left") for i in blocks)
        for title, row in rows.items()
    )
    legend = "<p>A red frame marks a layer that is flagged as too coarse.</p>" * bool(flagged)
    return f'<div style="overflow-x:auto;font-size:85%">{_bare_table([head, *body])}{legend}</div>'


def folded(title: str, table: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""

    def row(cells: Sequence[str], tag: str) -> str:
        pairs = zip(["left", *["right"] * (len(cells) - 2), "left"], map(escape, cells), strict=True)
        return "<tr>" + "".join(f'<{tag} style="text-align:{side}">{cell}</{tag}>' for side, cell in pairs) + "</tr>"

    header, *body = table
    return (
        f'<details><summary style="cursor:pointer">{escape(title)}</summary><div style="max-height:24em;overflow:auto">'
        f"<table><thead>{row(header, 'th')}</thead><tbody>{''.join(row(cells, 'td') for cells in body)}</tbody></table>"
        "</div></details>"
    )


def _bare_table(rows: Sequence[str]) -> str:
    body = "".join(f'<tr style="{_PLAIN}">{row}</tr>' for row in rows)
    return f'<table style="border-collapse:collapse;table-layout:auto;margin:0 0 1em">{body}</table>'
