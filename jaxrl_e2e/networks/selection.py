"""From the network settings and an env's observation space to what is built."""

import itertools
from collections.abc import Callable, Sequence

import flax.linen as nn

from jaxrl_e2e.core import spaces
from jaxrl_e2e.networks import images, torsos
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError, unknown

Network = str | Callable[..., nn.Module]  # A name, `file.py:attr`, or the user's Flax module.
_PRIVILEGED = ("privileged_state", spaces.WORLD_KEY)


def choose_network(network: Network, space: spaces.Space) -> Network:
    """The network that `--network` stands for, if it can read this observation."""
    if network == "auto":
        return torsos.fitting_network(space)
    if not isinstance(network, str) or usercode.is_users(network):
        return network
    if network not in torsos.HIDDEN_SIZES:
        raise unknown("network", network, ["auto", *torsos.HIDDEN_SIZES])
    side = torsos.SMALLEST_IMAGE.get(network, 0)
    if max(map(images.image_side, spaces.leaves(space))) < side:
        raise UsageError(
            f"--network={network} needs an image of at least {side}x{side}, but the "
            f"observation is {space}. Use --network={torsos.fitting_network(space)}."
        )
    return network


def square_layer_width(network: Network, hidden_sizes: Sequence[int]) -> int:
    """The most inputs and outputs that a hidden layer has both of. 0 unless all are dense."""
    if network == "residual":
        return max(hidden_sizes, default=0)
    return max(map(min, itertools.pairwise(hidden_sizes)), default=0) if network == "mlp" else 0


def choose_critic_obs(keys: tuple[str, ...] | None, space: spaces.Space) -> tuple[str, ...]:
    """The parts that only the critic sees: `keys`, or for None those with a privileged name."""
    if keys is not None:
        spaces.check_parts("critic_obs", space, critic_paths(space, keys))
        return keys
    present = spaces.part_names(space)
    found = tuple(key for key in _PRIVILEGED if critic_paths(space, [key])[0] in present)
    return found if actor_space(space, found) else ()


def critic_paths(space: spaces.Space, keys: Sequence[str]) -> tuple[str, ...]:
    """Where these keys of the env's observation lie. `--agent_index` nests that a level down."""
    names = spaces.part_names(space)
    is_nested = "agent_index" in names
    return tuple(
        f"observation.{k}" if is_nested and f"observation.{k}" in names else k for k in keys
    )


def actor_space(space: spaces.Space, critic_obs: Sequence[str] | None) -> spaces.Space:
    """An observation space without the parts that only the critic sees."""
    return spaces.without(space, critic_paths(space, critic_obs or ()))
