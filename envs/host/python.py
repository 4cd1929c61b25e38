"""From one instance of a Python env, in any API, to a bridge that runs many."""

import dataclasses
import functools
import pickle
import random
import traceback
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import psutil

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.goals import DESIRED
from jaxrl_e2e.core.info import COST
from jaxrl_e2e.envs.host import multiagent, rehearsal, remote, simulators, turns, vector, wire
from jaxrl_e2e.envs.host.bridge import HostBridge
from jaxrl_e2e.envs.host.buffers import Layout
from jaxrl_e2e.envs.host.pool import LocalPool, ProcessPool
from jaxrl_e2e.envs.host.simulators import Factory, PythonEnv
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.system import signals, subprocesses, usercode
from jaxrl_e2e.system.errors import RunError, UsageError
from jaxrl_e2e.system.streams import warn

_TIME_LIMITS = ("max_episode_steps", "max_cycles")
_TIMED_STEPS = 3  # The first is often slow.
_WAITING = 4  # A step mostly waits if it takes this many times as long as it computes.
_Result = TypeVar("_Result")


def call_with_timeout(
    name: str, what: str, function: Callable[[], _Result], timeout: float
) -> _Result:
    """Call an env's "constructor", "reset" or "step" in this process. A stop interrupts it too."""
    seconds, message = simulators.limit_of(what, timeout)
    with signals.Watchdog() as watchdog:
        return watchdog.call(function, signals.Limit(seconds, f"The env {name} failed. {message}"))


def build_sample(
    name: str, factory: Factory, needs_num_envs: bool, options: EnvOptions
) -> PythonEnv:
    """One env, from which to learn its kind and its spaces."""
    build = functools.partial(factory, 0, **({"num_envs": 1} if needs_num_envs else {}))
    return call_with_timeout(name, "constructor", build, options.timeout)


def make(name: str, sample: PythonEnv, factory: Factory, options: EnvOptions) -> HostBridge:
    """A bridge to the envs that `factory` builds, of which `sample` is one."""
    is_turn_based = hasattr(sample, "agent_iter")
    if is_turn_based and getattr(sample, "metadata", {}).get("is_parallelizable"):
        raise UsageError(f"The agents of {name} can act at the same time. Use its parallel_env.")
    if vector.is_vector(sample):
        options = options if options.are_workers_given else dataclasses.replace(options, workers=0)
    elif hasattr(sample, "step_async"):
        raise UsageError(f"{name} is a vector env, but not in Gymnasium's API. Give a single env.")
    try:
        _refuse_running_normalizer(sample)
        if is_turn_based:
            sample = turns.TurnBased(sample)
            factory = dataclasses.replace(factory, wrapper=turns.TurnBased)
        layout, options = _rehearsed(name, sample, factory, options)
    except UsageError as error:
        raise UsageError(f"The env {name} cannot be used. {error}") from error
    except RunError:
        raise
    except (Exception, SystemExit) as error:
        raise RunError(f"The env {name} failed.\n{traceback.format_exc().rstrip()}") from error
    if options.workers:
        subprocesses.serialize(factory, "The env's factory", "use --env_workers=0")
    pool = ProcessPool if options.workers else LocalPool
    bridge = HostBridge(layout, functools.partial(pool, factory, layout), options)
    bridge.has_hidden_information = is_turn_based and sample.has_hidden_information
    if DESIRED in spaces.part_names(layout.observation_space):
        bridge.sample = sample
    owners = getattr(sample, "spec", None), sample
    limits = (getattr(owner, field, None) for owner in owners for field in _TIME_LIMITS)
    bridge.time_limit = next((limit for limit in limits if isinstance(limit, int)), None)
    bridge.frame_rate = (getattr(sample, "metadata", None) or {}).get("render_fps")
    return bridge


def _refuse_running_normalizer(env: PythonEnv) -> None:
    is_remote = isinstance(env, remote.RemoteEnv)
    if wrapper := env.running_normalizer() if is_remote else wire.running_normalizer(env):
        flag = "--normalize_obs" if "Observation" in wrapper else "--normalize_reward"
        raise UsageError(
            f"The statistics in its {wrapper} wrapper would differ between copies of the env, and "
            f"be lost after training. Take the wrapper out, and use {flag}."
        )


def _rehearsed(
    name: str, env: PythonEnv, factory: Factory, options: EnvOptions
) -> tuple[Layout, EnvOptions]:
    """This resets the env, which is the only way to learn of its masks and agents, and steps it."""
    generators = _global_generators()
    first = call_with_timeout(name, "reset", lambda: simulators.reset(env, 0), options.timeout)
    if vector.is_vector(env):
        layout = vector.layout_of(name, env, first, options, factory.takes_num_envs)
    elif agents := multiagent.agents_of(env, first[0]):
        layout = multiagent.layout_of(name, env, agents, *first, options)
    else:
        layout = simulators.layout_of(name, env, first, options)
    if isinstance(env, turns.TurnBased) and env.is_zero_sum:
        keys = *layout.info_keys, turns.PLAYER
        layout = dataclasses.replace(layout, info_keys=keys, has_turns=True)
    if layout.vector_size is None:
        layout = dataclasses.replace(layout, can_save=_can_save(name, env))
    timed = functools.partial(call_with_timeout, name, "step", timeout=options.timeout)
    chooses_workers = options.workers and not options.are_workers_given
    steps, needs_cost = _TIMED_STEPS if chooses_workers else 1, COST in options.agent_info
    cost = rehearsal.rehearse(env, layout, first, timed, steps, needs_cost=needs_cost)
    # Envs that share a worker's generator repeat their results only with the same workers.
    if chooses_workers and _global_generators() == generators:
        options = _with_workers_for(cost, options)
    return layout, options


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _with_workers_for(cost: rehearsal.StepCost, options: EnvOptions) -> EnvOptions:
    """Envs that mostly wait can use more workers than there are cores, as far as memory allows."""
    workers = options.workers
    if cost.computing < cost.seconds / _WAITING:
        fitting = psutil.virtual_memory().available // psutil.Process().memory_info().rss
        workers = max(
            workers, min(int(workers * cost.seconds / max(cost.computing, 1e-6)), fitting)
        )
    return dataclasses.replace(options, workers=workers, step_seconds=cost.seconds)


def _can_save(name: str, env: PythonEnv) -> bool:
    if not all(callable(getattr(env, method, None)) for method in ("get_state", "set_state")):
        return False
    try:
        env.set_state(wire.decode(wire.encode(env.get_state(), strict=True)))
    except Exception as error:
        why = usercode.summarize(error)
        warn(f"The state of {name} cannot be saved ({why}), so a resume starts new episodes.")
        return False
    return True
