"""Action masks. NumPy only, since env workers import this.

Everywhere, a flat mask has the choices in the order in which the action space declares them.
"""

from collections.abc import Mapping
from typing import cast

import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.spaces import MASK_KEY, ActionSpace, AnyArray, Composite, Discrete, Nest
from jaxrl_e2e.system.errors import UsageError

EMPTY_MESSAGE = (
    f"An {MASK_KEY} leaves no legal action although the episode goes on. "
    "End the episode there, or keep one action legal."
)
_IGNORE = "To ignore the mask, use --nomask_actions."


def find(observation: object, info: object = None) -> AnyArray:
    """The action mask in an observation or an info dict, or None."""
    for source in (observation, info):
        mask = (
            source.get(MASK_KEY) if isinstance(source, Mapping) else getattr(source, MASK_KEY, None)
        )
        if mask is not None:
            return mask
    return None


def check(space: ActionSpace, entries: int) -> None:
    if spaces.choices_of(space) is None:
        raise UsageError(f"{MASK_KEY} needs discrete actions, but the env takes {space}. {_IGNORE}")
    if entries != space.size:
        raise UsageError(
            f"{MASK_KEY} has {entries} entries, but {space} needs {space.size}: "
            "one for each value of each choice. " + _IGNORE
        )


def flat(space: ActionSpace, mask: Nest) -> np.ndarray:
    """One host mask as a vector."""
    joined = np.concatenate([np.ravel(part) for part in parts(space, mask)]) != 0
    check(space, joined.size)
    return joined


def parts(space: "ActionSpace | spaces.Space | None", mask: Nest) -> list[AnyArray]:
    """The arrays of a mask that is a dict or tuple, in the order of a flat one."""
    if not isinstance(mask, Mapping | tuple | list):
        return [] if mask is None else [mask]
    space = space.parts if isinstance(space, Composite) else space
    inner = {key: x for key, x in spaces.parts_of(space).items() if _has_choices(x)}
    if isinstance(mask, Mapping):
        _check_keys(mask, list(inner))
        mask = [mask[key] for key in inner or mask]
    given = [x for x in mask if x is not None]  # Gymnasium has None for continuous parts.
    owners = list(inner.values()) if len(given) == len(inner) else [None] * len(given)
    return [x for owner, part in zip(owners, given, strict=True) for x in parts(owner, part)]


def _has_choices(space: spaces.Space) -> bool:
    return any(isinstance(part, Discrete) for part in spaces.leaves(space))


def _check_keys(mask: Mapping[str, Nest], expected: list[object]) -> None:
    if missing := [key for key in expected if key not in mask]:
        raise UsageError(
            f"{MASK_KEY} has the keys {list(mask)}, but the action has a part {missing[0]!r}. "
            "Give a mask for each discrete part, under its key."
        )
    if not expected and list(mask) != sorted(mask):
        raise UsageError(
            f"{MASK_KEY} has the keys {list(mask)}, but the action's choices have no names, so "
            "their order is not clear. Give the masks as a tuple."
        )


def for_head(space: ActionSpace, mask: AnyArray) -> AnyArray:
    """A flat mask [..., size] in the order of `choices_of`, which sorts a dict's keys."""
    is_sorted = not isinstance(space, Composite) or space.mask_order is None or mask is None
    return mask if is_sorted else mask[..., cast(Composite, space).mask_order]


def reordering(source: ActionSpace, target: ActionSpace) -> np.ndarray | None:
    """The index that turns a flat mask for one space into one for the same in another order.

    None if their orders are the same.
    """
    places = np.arange(source.size)
    index = for_head(source, places)[np.argsort(for_head(target, places))]
    return None if (index == places).all() else index


def leaves_no_choice(space: ActionSpace, mask: AnyArray) -> AnyArray:
    """Whether some part of the action has no legal value, for each mask along the last axis."""
    ends = np.cumsum(cast(Discrete, spaces.choices_of(space)).n.ravel())
    mask = for_head(space, mask)
    has_none = ~mask[..., : ends[0]].any(-1)
    for start, end in zip(ends[:-1], ends[1:], strict=True):
        has_none = has_none | ~mask[..., start:end].any(-1)
    return has_none
