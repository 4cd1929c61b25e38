"""Steps of one sample of a Python env, so that its mistakes and its cost show before compiling."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxrl_e2e.core import masks, padding, sets, spaces
from jaxrl_e2e.core.info import COST, MISSING_COST
from jaxrl_e2e.envs.host import worker
from jaxrl_e2e.envs.host.buffers import Buffers, Column, Layout
from jaxrl_e2e.envs.host.simulators import PythonEnv, Reset
from jaxrl_e2e.system.errors import UsageError

# For a vector env that does not say when it resets: the most steps, and the ends that are enough.
_MOST_STEPS, _ENOUGH_ENDS = 2048, 16
_ENOUGH_SECONDS = 0.01  # After such a step, no more are timed.


class StepCost(NamedTuple):
    """The seconds of one env's step, and those in which it computes and does not wait."""

    seconds: float = math.inf
    computing: float = math.inf


def rehearse(
    env: PythonEnv,
    layout: Layout,
    first: Reset,
    timed: Callable[[Callable[[], None]], None],
    steps: int,
    *,
    needs_cost: bool,
) -> StepCost:
    """Check `first`, the result of the env's reset, and then some steps, which `timed` makes.

    Returns the cost of the fastest.
    """
    envs = 1 if layout.vector_size is None else int(env.num_envs)
    buffers = Buffers(layout, envs)
    simulator = worker.simulator_of(env, layout, buffers, range(envs))
    simulator.show(*first)
    is_present = buffers.scalars[:, Column.TERMINATED] == 0
    present = spaces.map_leaves(
        lambda _, __, x: x[is_present], layout.observation_space, buffers.observation
    )
    spaces.check_in_range(layout.observation_space, sets.blanked(layout.observation_space, present))
    random, costs = np.random.default_rng(0), []

    def step() -> None:
        _choose_actions(layout, buffers, random)
        timed(simulator.step)

    def measure() -> None:
        """Back to back, since each call of `timed` leaves the CPU's caches cold."""
        for _ in range(steps):
            _choose_actions(layout, buffers, random)
            computed, began = time.process_time(), time.perf_counter()
            simulator.step()
            costs.append(StepCost(time.perf_counter() - began, time.process_time() - computed))
            is_first = len(costs) == 1  # A later step of a vector env may only reset.
            if (
                needs_cost
                and is_first
                and np.isnan(buffers.scalars[:, layout.column_of(COST)]).all()
            ):
                raise UsageError(f"It reports no cost. {MISSING_COST}")
            if simulator.is_over or costs[-1].seconds > _ENOUGH_SECONDS:
                break

    if not layout.declares_autoreset:
        _check_autoreset(layout, buffers, step)
    elif not layout.has_waits:  # Unity's steps have been read already, to count its agents.
        timed(measure)
    return min(costs, default=StepCost())


def _choose_actions(layout: Layout, buffers: Buffers, random: np.random.Generator) -> None:
    """Write a random legal action for every slot."""
    for slot, into in enumerate(buffers.action.reshape(len(buffers.action), -1)):
        space, mask = layout.action_space, None if buffers.mask is None else buffers.mask[slot]
        if layout.padding:
            space, kind = layout.padding.spaces_of_agent(slot).action, layout.padding.kinds[slot]
            legal = buffers.observation[kind].get(padding.LEGAL)
            mask = None if legal is None else legal[slot]
        choices, values = spaces.choices_of(space), []
        if choices is not None:
            weights = random.random(choices.size) + (
                0 if mask is None else masks.for_head(space, mask)
            )
            each = np.split(weights, np.cumsum(choices.n)[:-1])
            values += list(choices.start.ravel() + [x.argmax() for x in each])
        box = space.box if isinstance(space, spaces.Composite) else space
        if isinstance(box, spaces.Box):
            low, high = np.where(box.bounded, box.low, -1), np.where(box.bounded, box.high, 1)
            values += list(np.ravel(np.clip(random.uniform(low, high), box.low, box.high)))
        into[: len(values)] = values


def _check_autoreset(layout: Layout, buffers: Buffers, step: Callable[[], None]) -> None:
    """Refuse a vector env unless it is seen to spend a step on each reset.

    That step pays nothing, which `step` checks, and ends no episode. It is seen in any of three
    ways: it leads toward the first observations, later episodes take one step more than the first,
    or a true first step does pay.
    """

    def observations() -> np.ndarray:
        parts = spaces.by_path(layout.observation_space, buffers.observation).values()
        return np.hstack([x.reshape(len(x), -1) for x in parts], dtype=np.float64)

    def distance(rows: np.ndarray) -> np.ndarray:
        return np.array([abs(starts - row).sum(1).min() for row in rows])

    starts = final = observations()
    was_done: spaces.AnyArray = np.zeros(len(starts), bool)
    end_steps: list[list[int]] = [[] for _ in starts]
    is_nearer: list[bool] = []  # To a first observation, than in the step that ended the episode.
    ends_again = first_step_pays = False
    for number in range(1, _MOST_STEPS + 1):
        step()
        is_done = buffers.scalars[:, [Column.TERMINATED, Column.TRUNCATED]].any(1)
        now = observations()
        first_step_pays |= number == 1 and bool(buffers.scalars[:, Column.REWARD].all())
        ends_again |= bool((was_done & is_done).any())
        is_nearer += list(distance(now[was_done]) < distance(final[was_done]))
        for row in np.flatnonzero(is_done):
            end_steps[row].append(number)
        final, was_done = now, is_done
        if len(is_nearer) >= _ENOUGH_ENDS + len(starts):
            break
    later_lengths = {length for steps in end_steps for length in np.diff(steps)}
    signs = [
        len(is_nearer) >= 4 and np.mean(is_nearer) > 0.8,
        len(later_lengths) == 1 and later_lengths == {steps[0] + 1 for steps in end_steps if steps},
        is_nearer and first_step_pays,
    ]
    if ends_again or not any(signs):
        raise UsageError(
            "It does not declare when it resets, and it was not seen to do so in a step of its "
            "own. If it does, give it metadata = {'autoreset_mode': "
            "gymnasium.vector.AutoresetMode.NEXT_STEP}. If it resets in the step that ends an "
            "episode, make it wait for the next, or give a single env."
        )
