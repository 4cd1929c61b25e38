"""Training runs, populations and searches."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

from jaxrl_e2e.api import requests
from jaxrl_e2e.api.runs import Run, in_every_process
from jaxrl_e2e.backend import devices
from jaxrl_e2e.config import resolve
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.searching import search as searching
from jaxrl_e2e.searching.space import Search
from jaxrl_e2e.storage import directory, file_names, files
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import RunError, Stopped, UsageError
from jaxrl_e2e.training import local_processes
from jaxrl_e2e.training import train as training
from jaxrl_e2e.training.population import evolve as evolving


def train(
    env: object = None,
    agent: object = None,
    *,
    env_params: object = None,
    callback: Callable[[list[Json]], object] | None = None,
    **flags: object,
) -> Run:
    """Train, or resume the run in `run_dir`.

    Args:
        env: A name, a factory, a gymnax env or (env, params) pair, or one Gymnasium env instance.
        agent: An instance such as `PPO(learning_rate=3e-4)`, a class or a name. Default: PPO.
        env_params: An on-device env's parameters, as a dict, or gymnax's own object.
        callback: Gets each new set of metric rows, one per member. Return True to save and stop.
        **flags: Any flag of `jaxrl-e2e train`. A list for an agent's float is a sweep.
            `init_from` also takes a `Run` or a `Policy`, and `demonstrations` a dict of arrays.

    Returns:
        The run, finished or stopped early. None after `dry_run=True`.

    Raises:
        UsageError: On bad input, before any training.
        RunError: If the run fails, or after saving on SIGTERM.
        KeyboardInterrupt: After saving on Ctrl-C.
    """
    if callback is not None and not callable(callback):
        raise UsageError(
            "callback must be one function of the metric rows. Let it call any others."
        )
    request = requests.of(env=env, env_params=env_params, agent=agent, **flags)
    return _run_of(
        _unless_stopped(lambda: local_processes.run(training.train, request, callback)), env
    )


def evolve(env: object = None, agent: object = None, **flags: object) -> Run:
    """Train a population in generations, or resume the one in `run_dir`. It raises as `train` does.

    Args:
        env: As for `train`.
        agent: As for `train`.
        **flags: Any flag of `jaxrl-e2e evolve`. A range is text, as "loguniform(1e-5,1e-2)".
            With no range, the settings that usually matter most vary around their defaults.

    Returns:
        The run, whose members are the population.
    """
    request, command_flags, texts = requests.with_ranges(
        evolving.Evolution, dict(env=env, agent=agent) | flags
    )

    def task(request: resolve.Request, _: object) -> training.Outcome:
        return evolving.evolve(request, command_flags, texts)

    return _run_of(_unless_stopped(lambda: local_processes.run(task, request)), env)


class SearchResult(NamedTuple):
    """A search that has ended.

    Attributes:
        run_dir: Its folder, for `load_runs` and `report`.
        trials: The rows of trials.jsonl.
        best: The winner's row, with its `flags`, `score` and `run_dir`, and under `fresh` its score
            on other seeds. None if the search stopped before any trial had finished.
    """

    run_dir: Path
    trials: list[Json]
    best: Json | None

    @property
    def importance(self) -> Json | None:
        """Which settings mattered, and by how much, as in summary.json."""
        return directory.read_summary(self.run_dir).get("importance")


def search(env: object = None, agent: object = None, **flags: object) -> SearchResult:
    """Search hyperparameters, or resume the search in `run_dir`. It raises as `train` does.

    Args:
        env: As for `train`.
        agent: As for `train`.
        **flags: Any flag of `jaxrl-e2e search`. A range is text, as "loguniform(1e-5,1e-2)".
            With no range, the settings that usually matter most vary around their defaults.

    Returns:
        A named tuple of the search's `run_dir`, its `trials`, and the `best` of them. Its
        `importance` says which settings mattered, and by how much.
    """
    request, command_flags, texts = requests.with_ranges(Search, dict(env=env, agent=agent) | flags)
    if request.weights:
        raise UsageError("A search starts from files. Give init_from=policy.export('start.npz').")
    if request.logs is not None:
        raise UsageError(
            "A search reads files. Save the demonstrations with np.savez(FILE, **logs)."
        )
    with devices.on_cpu():
        folder = _unless_stopped(lambda: searching.search(request, command_flags, texts)).run_dir
    assert folder is not None
    trials = list(files.read_lines(folder / file_names.TRIALS, "trial"))
    best = directory.read_summary(folder).get("best")
    return SearchResult(folder, redaction.redact(trials), best)


def _unless_stopped(command: Callable[[], training.Outcome]) -> training.Outcome:
    try:
        outcome = command()
    except Stopped as stop:
        if stop.args[0] == "SIGINT":
            raise KeyboardInterrupt from None
        raise
    if outcome.signal == "SIGINT":  # A loop over several runs must not go on to the next.
        raise KeyboardInterrupt
    if outcome.signal:
        raise RunError(f"{outcome.signal} stopped the run. It is saved in {outcome.run_dir}.")
    return outcome


def _run_of(outcome: training.Outcome, env: object) -> Run:
    if outcome.run_dir is None:
        return None  # type: ignore[return-value]
    is_joined = jax.distributed.is_initialized()
    run = in_every_process(outcome.run_dir) if is_joined else Run(outcome.run_dir)
    run._env = None if isinstance(env, str) else env
    return run
