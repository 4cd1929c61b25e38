"""Numbers and tables as they are printed."""

from collections.abc import Sequence

import tqdm


def count(n: float) -> str:
    """A count, as 950 or 1.20M."""
    return tqdm.tqdm.format_sizeof(n) if n >= 1000 else f"{n:.0f}"


def number(x: float | None) -> str:
    """A score, to about three digits."""
    return "-" if x is None else f"{x:,.1f}" if abs(x) >= 100 else f"{x:.3g}"


def plural(n: int, noun: str) -> str:
    """A count with its noun, as "1 seed" or "8 seeds"."""
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def readable_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def table(rows: Sequence[Sequence[object]]) -> str:
    """Rows of cells in aligned columns."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(str(c).ljust(w) for c, w in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
