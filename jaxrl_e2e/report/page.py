"""A report as it is put together: one HTML page, and the same numbers as CSV.

Everything that comes from a run passes through here, and so stays text in both.
"""

import csv
import html
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.report.figures import Figure
from jaxrl_e2e.system.errors import require

Record = Json
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 1180px; margin: 0 auto;
       padding: 1em 1.5em 4em; overflow-wrap: anywhere }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
p { color: #555; margin: .4em 0 }
.warning { background: #fff4e0; border-left: 4px solid #E69F00; padding: .4em .8em; color: #222 }
.figures { display: grid; gap: .5em;
           grid-template-columns: repeat(auto-fill, minmax(min(var(--least), 100%), 1fr)) }
.table { max-height: 30em; overflow: auto; margin: .6em 0 }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .25em .7em; text-align: left; border-bottom: 1px solid #eee;
         overflow-wrap: normal }
th { position: sticky; top: 0; background: #f4f4f4 }
.number { text-align: right; white-space: nowrap }
.key { margin-right: 1.4em; display: inline-block; font-size: 13px }
.key i { display: inline-block; width: 1.4em; height: .3em; margin: 0 .4em .2em 0 }
"""
_SCRIPT = """
for (const [i, figure] of JSON.parse(document.getElementById("figures").textContent).entries())
  Plotly.newPlot("figure" + i, figure.data, figure.layout, {responsive: true, displaylogo: false});
"""
_NO_NETWORK = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)


class Page:
    def __init__(self, title: str):
        self._title, self._parts = title, [f"<h1>{html.escape(title)}</h1>"]
        self._figures: list[Figure] = []
        self._records: list[Record] = []

    def heading(self, text: str, level: int = 2) -> None:
        self._parts.append(f"<h{level}>{html.escape(text)}</h{level}>")

    def text(self, text: str, warning: bool = False) -> None:
        self._parts.append(f"<p{' class=warning' if warning else ''}>{html.escape(text)}</p>")

    def legend(self, colours: Mapping[str, str]) -> None:
        keys = (
            f'<span class=key><i style="background:{colour}"></i>{html.escape(name)}</span>'
            for name, colour in colours.items()
        )
        self._parts.append(f"<div>{''.join(keys)}</div>")

    def figures(self, figures: Sequence[Figure], least_width: int = 480) -> None:
        first = len(self._figures)
        self._figures += figures
        boxes = "".join(f"<div id=figure{first + i}></div>" for i in range(len(figures)))
        self._parts.append(f'<div class=figures style="--least:{least_width}px">{boxes}</div>')

    def table(self, name: str, records: Sequence[Record], **context: object) -> None:
        """Shown, and kept for the CSV with its context. A column with no value is left out."""
        self.record(name, records, **context)
        names = [n for n in _columns(records) if any(_is_known(r.get(n)) for r in records)]
        numeric = {n for n in names if any(isinstance(r.get(n), int | float) for r in records)}

        def row(tag: str, values: Iterable[object]) -> str:
            cells = (
                f"<{tag}{' class=number' if n in numeric else ''}>{html.escape(_formatted(x))}"
                for n, x in zip(names, values, strict=True)
            )
            return f"<tr>{''.join(cells)}\n"

        body = "".join(row("td", map(record.get, names)) for record in records)
        self._parts.append(f"<div class=table><table>{row('th', names)}{body}</table></div>")

    def record(self, name: str, records: Iterable[Record], **context: object) -> None:
        """Numbers that the page only draws."""
        self._records += ({"table": name, **context, **record} for record in records)

    def write_html(self, path: Path) -> None:
        library = require("plotly.offline", "report").get_plotlyjs()
        data = json.dumps(self._figures, separators=(",", ":"), allow_nan=False)
        data = data.replace("<", "\\u003c")  # So that no name can close the script.
        path.write_text(
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{_NO_NETWORK}">'
            '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
            f"<title>{html.escape(self._title)}</title><style>{_STYLE}</style>\n"
            + "\n".join(self._parts)
            + f'\n<script type="application/json" id="figures">{data}</script>'
            f"\n<script>{library}</script>\n<script>{_SCRIPT}</script></html>\n",
            encoding="utf-8",
            errors="replace",
        )

    def write_csv(self, path: Path) -> None:
        names = _columns(self._records)
        with open(path, "w", newline="", encoding="utf-8", errors="replace") as file:
            writer = csv.writer(file)
            writer.writerow(map(_cell, names))
            writer.writerows(map(_cell, map(record.get, names)) for record in self._records)


def _columns(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))


def _is_known(value: object) -> bool:
    return value is not None and not (isinstance(value, float) and not math.isfinite(value))


def _formatted(value: object) -> str:
    if isinstance(value, float) and _is_known(value):
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
    return "" if not _is_known(value) else f"{value:,}" if type(value) is int else str(value)


def _cell(value: object) -> object:
    """A spreadsheet would run text that begins as a formula does."""
    if isinstance(value, str):
        return (
            f"'{value}"
            if value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r")
            else value
        )
    return "" if not _is_known(value) else f"{value:.7g}" if isinstance(value, float) else value
