"""What observations and actions look like. NumPy only, since env workers import this.

A space is a `Box` or a `Discrete`, or dicts and tuples of them. As an action space, such a nest
becomes one `Composite`. A set is a dict too, whose leaves are `in_set`: their first axis counts its
items.
"""

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxrl_e2e.system.errors import UsageError, refuse_unknown

Leaf: TypeAlias = "Box | Discrete"
ActionSpace: TypeAlias = "Leaf | Composite"
Space: TypeAlias = "Leaf | dict[Any, Space] | tuple[Space, ...]"
Nest: TypeAlias = Any  # Values in the structure of a space.
AnyArray: TypeAlias = Any  # A NumPy or a JAX array.
MASK_KEY = "action_mask"
ITEMS, PRESENT = "items", "present"  # The parts of a set.
WORLD_KEY = "world_state"  # The part of an observation that is for a central critic.
OUTSIDE_SPACE = (
    "The network cannot tell such values apart. Correct the env, or widen its observation_space."
)


class Box:
    """Real numbers of any shape, between bounds that may be infinite.

    Args:
        low: The lower bound of all elements, or of each.
        high: The upper bound of all elements, or of each.
        shape: Default: the bounds' shape.
        dtype: What the env gives or takes. It is stored as uint8 or float32.
    """

    in_set = False

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        shape: tuple[int, ...] | None = None,
        dtype: DTypeLike = "float32",
    ):
        self.shape = np.broadcast(low, high).shape if shape is None else tuple(map(int, shape))
        self.low = np.broadcast_to(np.asarray(low, np.float64), self.shape)
        self.high = np.broadcast_to(np.asarray(high, np.float64), self.shape)
        self.dtype = np.dtype(dtype)
        self.size = math.prod(self.shape)
        self.stored_dtype = np.dtype("uint8" if self.dtype in ("uint8", "bool") else "float32")

    @property
    def bounded(self) -> np.ndarray:
        """Whether each element has both bounds. A bound of 1e30 or more counts as none."""
        return np.maximum(np.abs(self.low), np.abs(self.high)) < 1e30

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "biu"

    @property
    def is_boolean(self) -> bool:
        """Whether it holds only 0 and 1, as `MultiBinary` does."""
        is_binary = self.is_integer and bool((self.low >= 0).all() and (self.high <= 1).all())
        return self.dtype.kind == "b" or is_binary

    def __repr__(self) -> str:
        low, high = _brief(self.low.min(initial=np.inf)), _brief(self.high.max(initial=-np.inf))
        return f"Box({low}, {high}, {self.shape}, {self.dtype})"


class Discrete:
    """Integers from `start` to `start + n - 1`.

    Args:
        n: How many values there are. An array makes one choice per element.
        start: The least value, of all choices or of each.
        dtype: What the env gives or takes.
    """

    stored_dtype, in_set = np.dtype("int32"), False

    def __init__(self, n: ArrayLike, start: ArrayLike = 0, dtype: DTypeLike = "int32"):
        self.n = np.asarray(n, np.int64)
        self.shape: tuple[int, ...] = self.n.shape
        self.start = np.broadcast_to(np.asarray(start, np.int64), self.shape)
        self.low, self.high = self.start, self.start + self.n - 1
        self.dtype = np.dtype(dtype)
        self.size = int(self.n.sum())  # Of a one-hot code, of the logits and of a mask.

    def __repr__(self) -> str:
        n = self.n.tolist() if self.n.size <= 8 else f"{_brief(self.n)}, shape={self.shape}"
        return (
            f"Discrete({n}, start={_brief(self.start)})" if self.start.any() else f"Discrete({n})"
        )


class Composite:
    """A dict or tuple of actions, as one vector of floats: all choices, and then all real numbers.

    Attributes:
        parts: The nest of spaces.
        discrete: All choices, end to end. None if there are none.
        box: All real numbers, end to end. None if there are none.
        size: The length of a mask, which covers the choices.
        mask_order: For each value of `discrete`, where a dict's keys are sorted, its place in a
            mask, where they are as declared. None if those are the same.
    """

    dtype = stored_dtype = np.dtype("float32")

    def __init__(self, parts: Space):
        def joined(kind: type, *fields: str) -> list[np.ndarray]:
            found = [part for part in leaves(parts) if isinstance(part, kind)]
            return [
                np.concatenate([np.ravel(getattr(x, f)) for x in found]) for f in fields if found
            ]

        choices, numbers = joined(Discrete, "n", "start"), joined(Box, "low", "high")
        self.parts, self.discrete = parts, Discrete(choices[0], choices[1]) if choices else None
        self.box = Box(numbers[0], numbers[1]) if numbers else None
        self.shape: tuple[int, ...] = (sum(part.low.size for part in leaves(parts)),)
        self.size = self.discrete.size if self.discrete else 0
        places = _places_in_mask(parts, itertools.count())
        self.mask_order = None if places == sorted(places) else np.array(places)

    def split(self, vector: AnyArray, cast: Callable[[Leaf, AnyArray], AnyArray]) -> Nest:
        """[..., length] in the structure of `parts`."""
        starts = {Discrete: 0, Box: self.discrete.n.size if self.discrete else 0}

        def part(_: str, space: Leaf) -> AnyArray:
            start = starts[type(space)]
            starts[type(space)] += space.low.size
            values = vector[..., start : start + space.low.size]
            return cast(space, values.reshape((*vector.shape[:-1], *space.shape)))

        return map_leaves(part, self.parts)

    def __repr__(self) -> str:
        return repr(self.parts)


def _places_in_mask(space: Space, counter: Iterator[int]) -> list[int]:
    if not isinstance(space, dict | tuple):
        return [next(counter) for _ in range(space.size if isinstance(space, Discrete) else 0)]
    declared = {key: _places_in_mask(part, counter) for key, part in parts_of(space).items()}
    return [place for key in sorted(declared) for place in declared[key]]


def choices_of(space: ActionSpace) -> Discrete | None:
    """What an action mask covers."""
    if isinstance(space, Composite):
        return space.discrete
    return space if isinstance(space, Discrete) else None


def as_traced_action(space: ActionSpace, action: AnyArray) -> Nest:
    """Actions of the program in the structure of the env's space."""

    def cast(part: Leaf, x: AnyArray) -> AnyArray:
        return x.astype("f4" if isinstance(part, Box) and not part.is_integer else "i4")

    if isinstance(space, Composite):
        return space.split(action, cast)
    return cast(space, action) if isinstance(space, Box) and space.is_integer else action


def as_host_action(space: ActionSpace, action: ArrayLike) -> Nest:
    """Actions of the program in the structure and dtypes of the env's space, in NumPy."""
    if not isinstance(space, Composite):
        return cast_action(space, action)[()]  # A scalar, which can be a key of a dict.
    return space.split(np.asarray(action), as_host_action)


def _brief(values: np.ndarray | np.floating) -> str:
    values = np.where(np.abs(values) < 1e30, values, np.copysign(np.inf, values))
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    return f"{low:.4g}" if low == high else f"{low:.4g}..{high:.4g}"


def map_leaves(
    f: Callable[..., object],
    space: Space,
    *values: Nest,
    path: str = "observation",
    whole_sets: bool = False,
) -> Nest:
    """Apply `f(path, leaf space, *leaf values)`. Values may be mappings, sequences or records.

    With `whole_sets`, a set counts as one leaf.
    """
    if not isinstance(space, dict | tuple) or (whole_sets and is_set(space)):
        return f(path, space, *values)

    def part(value: Nest, key: str | int) -> Nest:
        try:
            if isinstance(key, str) and not isinstance(value, Mapping):
                return getattr(value, key)
            return value[key]
        except (AttributeError, LookupError, TypeError):
            raise UsageError(f"{path} has no part {key!r}, which its space declares.") from None

    parts = {
        key: map_leaves(
            f,
            space[key],
            *(part(v, key) for v in values),
            path=f"{path}[{key!r}]",
            whole_sets=whole_sets,
        )
        for key in (sorted(space) if isinstance(space, dict) else range(len(space)))
    }
    return parts if isinstance(space, dict) else tuple(parts.values())


def is_set(space: object) -> bool:
    return isinstance(space, dict) and getattr(space.get(PRESENT), "in_set", False)


def dotted(path: str) -> str:
    """A path as files and tensors name it: `observation.goal.0`."""
    return re.sub(r"\['?(.*?)'?\]", r".\1", path)


def leaves(space: Space) -> list[Leaf]:
    """The boxes and discrete parts, in the order of `jax.tree.leaves`."""
    return list(by_path(space).values())


def by_path(space: Space, *value: Nest) -> dict[str, Any]:
    """The boxes and discrete parts by their paths, or else those parts of a value."""
    found: dict[str, Any] = {}
    map_leaves(lambda path, *parts: found.setdefault(path, parts[-1]), space, *value)
    return found


def size(space: Space) -> int:
    """The inputs of a network: elements of boxes, and one-hot codes."""
    return sum(part.size for part in leaves(space))


def without_mask(space: Space) -> Space:
    if isinstance(space, dict):
        return {key: part for key, part in space.items() if key != MASK_KEY}
    return space


def parts_of(space: Any) -> dict[Any, Any]:
    """The parts of our space or another library's, by key or position. Empty for a leaf."""
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        return dict(parts)
    return dict(enumerate(parts)) if isinstance(parts, tuple | list) else {}


def part_names(space: object) -> list[str]:
    """The keys of an observation as flags name them: `goal`, and for nested ones `goal.0`."""
    return [
        name
        for key, part in ({} if is_set(space) else parts_of(space)).items()
        for name in (str(key), *(f"{key}.{inner}" for inner in part_names(part)))
    ]


def without(space: Any, names: Collection[str]) -> Any:
    """The space without these parts. A tuple that loses one becomes a dict by position."""
    if not names:
        return space
    kept = {}
    for key, part in parts_of(space).items():
        inner = [name.removeprefix(f"{key}.") for name in names if name.startswith(f"{key}.")]
        rest = without(part, inner)
        if str(key) not in names and (not inner or parts_of(rest)):
            kept[key] = rest
    return kept


def check_parts(flag: str, space: object, names: Collection[str]) -> None:
    """Refuse names of parts that are not there, or that leave nothing."""
    if not names:
        return
    if not part_names(space):
        raise UsageError(
            f"--{flag} names parts of a dict or tuple, but the observation is {space}."
        )
    refuse_unknown(f"--{flag} key", names, [n for n in part_names(space) if n != MASK_KEY])
    if not without_mask(without(space, names)):
        raise UsageError(f"--{flag}={','.join(names)} leaves the policy nothing to observe.")


def stacked(space: Space, depth: int) -> Space:
    """The space of several observations. Vectors, and the items of sets, are joined end to end."""

    def stack(path: str, part: Leaf) -> Leaf:
        join = np.concatenate if len(part.shape) in (1, 4) or part.in_set else np.stack
        return reshaped(part, lambda bound: join([bound] * depth), part.in_set)

    return map_leaves(stack, space) if depth > 1 else space


def reshaped(part: Leaf, change: Callable[[np.ndarray], np.ndarray], in_set: bool) -> Leaf:
    """A leaf of the same kind, with `change` applied to the arrays of its bounds."""
    changed: Leaf
    if isinstance(part, Discrete):
        changed = Discrete(change(part.n), change(part.start), part.dtype)
    else:
        changed = Box(change(part.low), change(part.high), dtype=part.dtype)
    changed.in_set = in_set
    return changed


def has_named_parts(observation: Nest) -> bool:
    """Whether an observation, or its space, is a dict other than a set."""
    return isinstance(observation, Mapping) and not {ITEMS, PRESENT} <= observation.keys()


def with_world_state(observation: Nest, world: Nest) -> Nest:
    """An observation, or its space, with one more part."""
    parts = observation if has_named_parts(observation) else {"observation": observation}
    return {**parts, WORLD_KEY: world}


def out_of_range(space: Discrete, x: AnyArray) -> AnyArray:
    """For each element, whether the network could not tell its value from others.

    Many envs mean "none" by the value just below the space. That has a distinct code: all zeros.
    """
    return (x < space.low.astype(np.int32) - 1) | (x > space.high.astype(np.int32))


def check_in_range(space: Space, observation: Nest) -> None:
    """Refuse an observation in NumPy, or a batch, with a discrete value outside its space."""

    def check(path: str, part: Leaf, x: AnyArray) -> None:
        if isinstance(part, Discrete) and isinstance(x, np.ndarray):
            outside = x[out_of_range(part, x)]
            if outside.size:
                raise UsageError(f"The {path} holds {outside[0]}, outside {part}. {OUTSIDE_SPACE}")

    map_leaves(check, space, observation)


def cast_action(space: ActionSpace, action: ArrayLike) -> np.ndarray:
    """Actions in the space's dtype. Rounding to float32 may have crossed a bound."""
    if not isinstance(space, Box):
        return np.array(action, space.dtype)
    action = np.nan_to_num(np.asarray(action, np.float64))
    action = action if space.dtype.kind == "f" else np.rint(action)
    return np.asarray(np.clip(action, space.low, space.high), space.dtype)
