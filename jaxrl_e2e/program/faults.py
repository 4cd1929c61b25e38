"""Mistakes of an env that show only while it runs. The program counts them, and the host stops."""

import jax
import jax.numpy as jnp

from jaxrl_e2e.core import masks, spaces
from jaxrl_e2e.core.info import COST, MISSING_COST
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.types import Array, Env, TimeStep
from jaxrl_e2e.system.errors import RunError

NO_LEGAL_ACTION, OUT_OF_RANGE = "no_legal_action", "out_of_range"
LATE_REWARD, NOT_ZERO_SUM, NO_COST = "late_reward", "not_zero_sum", "no_cost"
FAULTS = NO_LEGAL_ACTION, OUT_OF_RANGE, LATE_REWARD, NOT_ZERO_SUM, NO_COST
INFO_PREFIX = "fault/"  # Under it, an adapter's info reports a fault that only it can see.


def find(env: ProgramEnv, previous: TimeStep, results: TimeStep, valid: Array) -> dict[str, Array]:
    """[T, N] Where each fault that this env could have has happened.

    Args:
        env: One team's part.
        previous: The timesteps before the steps.
        results: The timesteps after them.
        valid: The steps whose action counted.
    """
    found = {NO_LEGAL_ACTION: jnp.zeros_like(valid)}
    if previous.action_mask is not None:
        is_empty = masks.leaves_no_choice(env.action_space, previous.action_mask)
        found[NO_LEGAL_ACTION] = valid & is_empty
    observed = jax.tree.leaves(previous.observation)
    outside = [
        spaces.out_of_range(space, x).reshape(*valid.shape, -1).any(-1)
        for space, x in zip(spaces.leaves(env.observation_space), observed, strict=True)
        if isinstance(space, spaces.Discrete)
    ]
    if outside:
        found[OUT_OF_RANGE] = valid & jnp.stack(outside).any(0)
    if env.num_agents > 1 or env.agent_names:  # A team may have only one.
        found[LATE_REWARD] = previous.done & ~results.first & (abs(results.reward) > 0)
    if env.counts_cost:
        found[NO_COST] = valid & ~jnp.isfinite(results.info[COST])
    for key, x in (results.info or {}).items():
        if key.startswith(INFO_PREFIX):
            found[key.removeprefix(INFO_PREFIX)] = valid & (x > 0)
    return found


def message(fault: str, env: Env) -> str:
    parts = spaces.by_path(env.observation_space).items()
    discrete = "; ".join(f"{path}: {x}" for path, x in parts if isinstance(x, spaces.Discrete))
    return {
        NO_LEGAL_ACTION: masks.EMPTY_MESSAGE,
        OUT_OF_RANGE: f"A discrete observation lay outside its space ({discrete}). "
        + spaces.OUTSIDE_SPACE,
        LATE_REWARD: "An agent got a reward after it had left the episode, so it cannot learn from "
        "that. If the reward is earned, keep the agent in the episode until the end, and ignore "
        "its actions. If not, pay it 0.",
        NOT_ZERO_SUM: "The two players' rewards for a move did not sum to zero. Self-play takes "
        "one player's value to be minus the other's. To play for the margin, pay each player half "
        "the difference.",
        NO_COST: MISSING_COST,
    }[fault]


def error(fault: str, env: Env, name: str = "") -> RunError:
    return RunError(f"The env{name and ' '}{name} failed. {message(fault, env)}")
