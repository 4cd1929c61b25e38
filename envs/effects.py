"""Refusing what a user asks of an on-device env, where it would not have that effect."""

import copy
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.backend.analysis import dataflow
from jaxrl_e2e.core import conversion, spaces
from jaxrl_e2e.core.types import Array
from jaxrl_e2e.envs import params as env_params
from jaxrl_e2e.envs.device import DeviceEnv
from jaxrl_e2e.networks.images import input_divisor
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError


def check_traceable(env: DeviceEnv, variation: env_params.Variation) -> None:
    """Refuse a parameter with which the env cannot be traced, though it can with fixed values."""
    plain, keys = _without_variation(env), _keys()
    for name in variation.defaults:
        try:
            values = variation.typed({name: jnp.zeros((), jnp.float32)})
            jax.eval_shape(lambda x, keys: plain._with_params(x).reset(keys), values, keys)
        except Exception as error:
            jax.eval_shape(plain.reset, keys)  # Any other mistake in the env is reported as such.
            raise UsageError(
                f"The env parameter {name} decides a shape or a Python branch, so it cannot vary "
                f"within one program ({usercode.summarize(error):.160}). "
                + env_params.ONE_RUN_EACH.format(name)
            ) from error


def _without_variation(env: DeviceEnv) -> DeviceEnv:
    """The env at its fixed values."""
    plain = copy.copy(env)
    plain._variation = None
    return plain


def _keys() -> jax.ShapeDtypeStruct:
    """The shape of the keys for one env."""
    return jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 1))


def check_first_mask(env: DeviceEnv) -> None:
    """Refuse an env that masks every step of an episode but the first."""
    plain, keys = _without_variation(env), _keys()
    state, start = jax.eval_shape(jax.vmap(plain._reset_varied), keys, None)
    if start.action_mask is not None:
        return
    if jax.eval_shape(plain._step, state, plain._action_shape(1), keys)[1].action_mask is not None:
        raise UsageError(
            "The env's steps give an action_mask but its reset does not, so an episode's first "
            "action could be illegal. Give one there too; in a gymnax env, as the part action_mask "
            "of a dict observation. To ignore the mask, use --nomask_actions."
        )


def check_params(env: DeviceEnv, kwargs: Collection[str], params: object) -> None:
    """Refuse parameters that would be given or varied in vain.

    Args:
        env: With the parameters applied.
        kwargs: The names of the env arguments that the user has just given.
        params: The parameters that the user has just given: a dict, gymnax's object, or None.
    """
    arguments = {name: x for name, x in env._params_from_kwargs.items() if name in kwargs}
    is_whole = params is not None and not isinstance(params, Mapping)
    names = list(params) if isinstance(params, Mapping) else list(env._changed_params) * is_whole
    if twice := sorted(arguments.keys() & names):
        raise UsageError(f"--env_kwargs and --env_params both set {twice[0]}. Leave one out.")
    defaults = env._default_values()

    def is_default(x: spaces.AnyArray, name: str) -> bool:
        return name not in defaults or np.array_equal(x, defaults[name])

    values = {n: x for n, x in env._changed_params.items() if n in names} | arguments
    fixed = {
        name: jnp.asarray(x)
        for name, x in values.items()
        if np.asarray(x).dtype.kind in "biuf" and not is_default(x, name)
    }
    plain = _without_variation(env)
    varied: dict[str, Array] = {}
    if env._variation is not None:
        for name in (name for name in env._variation.defaults if name in names):
            _check_spaces_stay(plain, env._variation, name)
            varied |= env._variation.typed({name: jnp.zeros((), jnp.float32)})
    unread = [
        name
        for name in _unread(plain, fixed | varied)
        if name in varied
        or _declared(plain) == _declared(plain._with_params({name: defaults[name]}))
    ]
    if unread and not (is_whole and len(unread) < len(fixed)):  # An object may repeat itself.
        advice = env._why_unread.get(
            unread[0],
            "Leave it out, and set those that they do read. In an env of your own, read it from "
            "the parameters in the step, and not once in the constructor.",
        )
        raise UsageError(
            f"The env's reset and step never read its parameter {unread[0]}, so that would have no "
            f"effect. {advice}"
        )


def _unread(env: DeviceEnv, values: dict[str, Array]) -> list[str]:
    def play(values: dict[str, Array], action: Array, keys: Array) -> object:
        changed = env._with_params(values)
        state, timestep = jax.vmap(changed._reset_varied)(keys, None)
        return state, timestep, changed._step(state, action, keys)

    if not values:
        return []
    try:
        return dataflow.unread(play, values, env._action_shape(1), _keys())
    except Exception:  # One of them decides a shape or a Python branch, and so is read.
        each = values.items() if len(values) > 1 else ()
        return [found for name, x in each for found in _unread(env, {name: x})]


def _declared(env: DeviceEnv) -> dict[str, object]:
    """What a program takes from the env before it starts."""
    observed, actions, time_limit = env._spaces_and_limit()
    inputs = [
        (part.shape, part.n.tolist() if isinstance(part, spaces.Discrete) else input_divisor(part))
        for part in spaces.leaves(conversion.convert_observation(observed))
    ]
    return {
        "observation space": inputs,
        "action space": conversion.to_json(conversion.convert_action(actions)),
        "time limit": time_limit,
    }


def _check_spaces_stay(env: DeviceEnv, variation: env_params.Variation, name: str) -> None:
    default, usual = variation.defaults[name], _declared(env)
    for end in np.unique(variation.ends(name)):
        value = np.full(default.shape, end).astype(default.dtype)
        declared = _declared(env._with_params({name: value if value.ndim else value.item()}))
        if changed := [what for what in usual if declared[what] != usual[what]]:
            raise UsageError(
                f"The env parameter {name} changes the {changed[0]}, so it cannot vary within one "
                f"program. {env_params.ONE_RUN_EACH.format(name)}"
            )
