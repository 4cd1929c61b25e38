"""Plotly figures, as the plain dicts that plotly.js takes."""

import html
import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxrl_e2e.core.settings import Json

Figure = Json
MOST_MEMBERS = 128  # In a figure of the lineage.
# Okabe and Ito's colours, which stay distinct for most colour-blind readers, and three more.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333"]
COLOURS += ["#7B3294", "#8C510A", "#999999"]


class Curve(NamedTuple):
    name: str
    colour: str
    x: np.ndarray
    band: np.ndarray  # [3, points] The middle, and bounds that may be NaN.
    seeds: np.ndarray | None = None  # [seeds, points]


def _escaped(text: object) -> str:
    """Plotly reads tags in its labels."""
    return html.escape(str(text), quote=False)


def _wrapped(text: str, width: int) -> str:
    return "<br>".join(map(_escaped, textwrap.wrap(text, width, break_on_hyphens=False)))


def _numbers(values: ArrayLike) -> list[float | None]:
    return [float(f"{x:.6g}") if math.isfinite(x) else None for x in np.ravel(values).tolist()]


def _layout(x: str, y: str, height: int, **more: str | None) -> Json:
    def axis(title: str, kind: str | None) -> Json:
        style = {"gridcolor": "#e8e8e8", "zeroline": False, "automargin": True, "type": kind or "-"}
        return {"title": {"text": _escaped(title), "standoff": 8}, "exponentformat": "SI", **style}

    return {
        "xaxis": axis(x, more.pop("x_type", None)),
        "yaxis": axis(y, more.pop("y_type", None)),
        "height": height,
        "margin": {"l": 50, "r": 15, "t": 15, "b": 40},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "hoverlabel": {"namelength": -1},
        "showlegend": False,
        **more,
    }


def _many_lines(x: np.ndarray, rows: np.ndarray, **style: object) -> Json:
    """Many lines as one trace, with a gap after each."""
    xs = np.broadcast_to(np.append(x, np.nan), (len(rows), len(x) + 1))
    ys = np.pad(rows, ((0, 0), (0, 1)), constant_values=np.nan)
    return {"x": _numbers(xs), "y": _numbers(ys), "mode": "lines", "hoverinfo": "skip", **style}


def curves(drawn: Sequence[Curve], x: str, y: str, height: int = 360) -> Figure:
    traces = []
    for curve in drawn:
        known, line = np.isfinite(curve.band[1]), {"color": curve.colour}
        if known.any():
            outline = np.concatenate([curve.band[1, known], curve.band[2, known][::-1]])
            traces.append(
                {"x": _numbers([*curve.x[known], *curve.x[known][::-1]]), "y": _numbers(outline)}
                | {"fill": "toself", "fillcolor": curve.colour, "opacity": 0.18}
                | {"mode": "none", "hoverinfo": "skip"}
            )
        if curve.seeds is not None:
            traces.append(_many_lines(curve.x, curve.seeds, line=line | {"width": 1}, opacity=0.35))
        traces.append(
            {"x": _numbers(curve.x), "y": _numbers(curve.band[0]), "name": _escaped(curve.name)}
            | {"mode": "lines" if len(curve.x) > 1 else "markers", "line": line | {"width": 2}}
        )
    return {"data": traces, "layout": _layout(x, y, height)}


def scatter(
    points: Mapping[str, Sequence[tuple[object, float, str]]],
    x: str,
    y: str,
    kind: str,
    order: Sequence[object],
) -> Figure:
    """`points` are (x, y, note) by series. `kind` is the x axis: linear, log or category."""
    markers = (COLOURS[0], "circle"), (COLOURS[-1], "circle-open"), (COLOURS[1], "x")
    traces = [
        {
            "x": [_escaped(p[0]) if kind == "category" else p[0] for p in series],
            "y": [p[1] for p in series],
            "text": [_escaped(p[2]) for p in series],
            "name": name,
            "mode": "markers",
            "marker": {"color": colour, "size": 9, "symbol": symbol, "opacity": 0.8},
        }
        for (name, series), (colour, symbol) in zip(points.items(), markers, strict=False)
    ]
    layout = _layout(x, y, 280, x_type=kind)
    layout["xaxis"]["exponentformat"] = "power" if kind == "log" else "none"
    if kind == "category":
        layout["xaxis"] |= {"categoryorder": "array", "categoryarray": list(map(_escaped, order))}
    return {"data": traces, "layout": layout}


def lineages(
    drawn: Mapping[str, np.ndarray], parents: np.ndarray, logarithmic: Sequence[str] = ()
) -> list[Figure]:
    """One for each array [members, generations]. A line joins each value to its parent's."""
    return [_lineage(x, parents, name, name in logarithmic) for name, x in drawn.items()]


def _lineage(values: np.ndarray, parents: np.ndarray, y: str, log: bool) -> Figure:
    inherited = np.take_along_axis(values[:, :-1], parents[:, 1:], 0)[:MOST_MEMBERS]
    values, generations = values[:MOST_MEMBERS], np.arange(values.shape[1])
    gap, shape = np.full(inherited.shape, np.nan), inherited.shape
    starts, ends = np.broadcast_to(generations[:-1], shape), np.broadcast_to(generations[1:], shape)
    lines = {"x": _numbers(np.stack([starts, ends, gap], -1))}
    lines |= {"y": _numbers(np.stack([inherited, values[:, 1:], gap], -1))}
    style = {"mode": "lines", "line": {"color": COLOURS[0], "width": 1}, "opacity": 0.45}
    dots = {"x": _numbers(np.broadcast_to(generations, values.shape)), "y": _numbers(values)}
    members = [f"member {m}" for m in range(len(values)) for _ in generations]
    layout = _layout("generation", y, 300, y_type="log" if log else None)
    layout["yaxis"]["exponentformat"] = "power" if log else "SI"
    return {
        "data": [
            lines | style | {"hoverinfo": "skip"},
            dots
            | {"mode": "markers", "text": members, "name": "", "marker": {"color": COLOURS[0]}},
        ],
        "layout": layout,
    }


def stacked_bars(names: Sequence[str], parts: Mapping[str, Sequence[float]], x: str) -> Figure:
    traces = [
        {"type": "bar", "orientation": "h", "name": part, "marker": {"color": colour}}
        | {"x": _numbers(values), "y": [_wrapped(name, 40) for name in names]}
        for (part, values), colour in zip(parts.items(), itertools.cycle(COLOURS), strict=False)
        if any(values)
    ]
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"}
    layout = _layout(x, "", 110 + 28 * len(names), y_type="category", barmode="stack")
    layout["yaxis"]["autorange"] = "reversed"
    return {"data": traces, "layout": layout | {"showlegend": True, "legend": legend}}
