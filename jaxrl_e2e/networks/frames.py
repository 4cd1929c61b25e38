"""`--frame_stack`, as training and policies both apply it."""

import jax.numpy as jnp

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.types import Array, Observation


def push(
    space: spaces.Space, previous: Observation, frame: Observation, first: Array
) -> Observation:
    """[N, ...] The stack with a new frame. Where an episode starts, that frame fills it.

    Args:
        space: Of the stack.
        previous: The stack so far, or None if there is none.
        frame: In the structure of the space.
        first: [N]
    """

    def one(path: str, part: spaces.Leaf, new: Array, *old: Array) -> Array:
        new = new.reshape(len(new), -1)
        stack = jnp.concatenate([new] * (part.low.size // new.shape[1]), 1)
        if old:
            pushed = jnp.concatenate([old[0].reshape(stack.shape)[:, new.shape[1] :], new], 1)
            stack = jnp.where(first[:, None], stack, pushed)
        return stack.reshape(len(new), *part.shape)

    return spaces.map_leaves(one, space, frame, *([] if previous is None else [previous]))
