"""Results that outlive an interrupted benchmark, and how a table shows them."""

import json
from pathlib import Path

from jaxrl_e2e.storage import files


def kept(name, measure, *arguments):
    """What `measure` returns. It is called only if no earlier run has left that in this file."""
    if not (path := Path(name)).exists():
        with files.replacing(path) as partial:
            partial.write_text(json.dumps(measure(*arguments)), "utf-8")
    return json.loads(path.read_text("utf-8"))


def each(values, form):
    """Every seed's value."""
    return ", ".join(format(x, form) for x in values).replace("-", "−")
