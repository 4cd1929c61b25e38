"""Results that outlive an interrupted benchmark."""

import json


def kept(path, measure):
    """The result of `measure`, which is called only if no earlier run has left one in the file."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())
