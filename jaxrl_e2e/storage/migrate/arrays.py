"""The arrays of earlier releases' checkpoints, in today's form."""

import re

_ADDED_ARRAYS = [
    r"pending\.record\.1",  # Revision 0 kept no values for a small network, and does not read them.
    r"learner\.(.*\.)?moments\.(step\..*|reward\.largest)",
    r"actors\..*\.info\.fault%2F\w+",
]


def may_be_absent(array_name: str) -> bool:
    """Whether a checkpoint may lack this array, which then starts afresh."""
    return any(re.fullmatch(pattern, array_name) for pattern in _ADDED_ARRAYS)
