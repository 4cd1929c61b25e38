"""Our spaces from other libraries', and to and from JSON. NumPy only, for env workers."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from jaxrl_e2e.core import sets, spaces
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.spaces import ActionSpace, Box, Composite, Discrete, Space
from jaxrl_e2e.system.errors import UsageError


def convert_action(space: object) -> ActionSpace:
    """Our action space for one of Gymnasium's or gymnax's."""
    if isinstance(space, Composite):
        return space
    converted = convert(space, "action")
    if not spaces.leaves(converted):
        raise UsageError("The action space is empty. Give the env at least one action.")
    if sets.sizes(converted):
        raise UsageError("An action cannot be a Set. Use a Box or a Discrete of a fixed shape.")
    return Composite(converted) if isinstance(converted, dict | tuple) else converted


def convert_observation(
    space: object, dropped: Collection[str] = (), max_items: int | None = None
) -> Space:
    """Our observation space for another library's, without its mask and the parts to drop."""
    spaces.check_parts("drop_obs", space, dropped)
    return spaces.without_mask(convert(spaces.without(space, dropped), max_items=max_items))


def convert(
    space: Any, role: str = "observation", path: tuple[str, ...] = (), max_items: int | None = None
) -> Space:
    """Our space for one of Gymnasium's or gymnax's, whose classes share their names."""
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if isinstance(space, Box | Discrete):
        return space
    if "Box" in kinds:
        return Box(space.low, space.high, np.atleast_1d(space.shape).tolist(), space.dtype)
    if kinds & {"Discrete", "MultiDiscrete"}:
        n = space.n if "Discrete" in kinds else space.nvec
        return Discrete(n, getattr(space, "start", 0), space.dtype)
    if "MultiBinary" in kinds:
        if role == "action":
            return Discrete(np.full(space.shape, 2), dtype=space.dtype)
        return Box(0, 1, space.shape, "uint8")
    if kinds & {"Dict", "dict", "Tuple", "tuple"}:
        parts = {
            key: convert(part, role, (*path, str(key)), max_items)
            for key, part in spaces.parts_of(space).items()
        }
        return parts if kinds & {"Dict", "dict"} else tuple(parts.values())
    is_observed = role == "observation"
    drop = f" Or leave that part out, with --drop_obs={'.'.join(path)}." * bool(
        path and is_observed
    )
    if "Sequence" in kinds and is_observed:
        if max_items is None:
            raise UsageError(
                "The observation has a Sequence. If its order means nothing, give the most items "
                f"that it can hold, as --max_items=N, and it is read as a set.{drop}"
            )
        return dict(Set(convert(space.feature_space, role, path, max_items), max_items))
    raise UsageError(
        f"The {role} space {type(space).__name__} is not supported. Wrap the env so that it uses "
        f"Box, Discrete, MultiDiscrete or MultiBinary, and dicts and tuples of them.{drop}"
    )


class Set(dict[str, Space]):
    """Up to `max_items` things of one kind, in no order: an observation, or a part of one.

    Its value is `{"items": [max_items, ...], "present": bool[max_items]}`. The rows of absent items
    may hold anything. A Python env may also give a list of the items that are present.

    Args:
        item_space: Of one item: a `Box` or `Discrete`, or dicts and tuples of them.
        max_items: The most that there can be. A trained policy also acts on larger sets.
    """

    def __init__(self, item_space: object, max_items: int):
        item = convert(item_space)
        if sets.sizes(item):
            raise UsageError("The items of a Set cannot hold sets. Give each a fixed shape.")
        if not isinstance(max_items, int | np.integer) or not 1 <= max_items <= sets.MOST_ITEMS:
            raise UsageError(
                f"A Set's max_items must be from 1 to {sets.MOST_ITEMS:,}, not {max_items!r}."
            )
        super().__init__(sets.space_of(item, max_items))


def to_json(space: "Space | Composite", order: Callable[..., list[Any]] = sorted) -> Json:
    """A space as JSON, with keys in this `order`. An action's stay as declared, as in its mask."""

    def compact(values: np.ndarray) -> object:
        finite = np.nan_to_num(values)  # Strict JSON has no infinity.
        return (finite.flat[0] if np.unique(finite).size == 1 else finite).tolist()

    if isinstance(space, Composite):
        return to_json(space.parts, list)
    if isinstance(space, dict):  # As pairs, because keys need not be text.
        return {"dict": [[key, to_json(space[key], order)] for key in order(space)]}
    if isinstance(space, tuple):
        return {"tuple": [to_json(part, order) for part in space]}
    bounds = {"low": compact(space.low), "high": compact(space.high)}
    kind = "box" if isinstance(space, Box) else "discrete"
    body = {**bounds, "shape": list(space.shape), "dtype": space.dtype.name}
    return {kind: body | ({"in_set": True} if space.in_set else {})}


def from_json(stored: Json) -> Space:
    ((kind, body),) = stored.items()
    if kind == "dict":
        return {key: from_json(part) for key, part in body}
    if kind == "tuple":
        return tuple(map(from_json, body))
    box = Box(body["low"], body["high"], body["shape"], body["dtype"])
    leaf = box if kind == "box" else Discrete(box.high - box.low + 1, box.low, box.dtype)
    leaf.in_set = body.get("in_set", False)
    return leaf
