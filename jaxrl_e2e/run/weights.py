"""One member's weights and normaliser, read from a run or a file, and `--init_from`."""

import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.errors import RunError, UsageError
from jaxrl_e2e.program.state import State
from jaxrl_e2e.run import checkpoints, cluster, directory, snapshot
from jaxrl_e2e.run.checkpoints import Checkpoint, named

PARAMS, MOMENTS = "learner.params", "learner.moments"
Weights = dict[str, np.ndarray]


def open_checkpoint(run_dir: Path, which: str | int, warn: Callable[[str], None]) -> Checkpoint:
    steps = checkpoints.steps_in(run_dir)
    if which == "last":
        found = checkpoints.newest_good(run_dir, warn)
        if found is None:
            raise UsageError(f"{run_dir} has no checkpoint yet. Wait for its first, or resume it.")
        return found
    if not str(which).isdecimal() or int(which) not in steps:
        raise UsageError(
            f"{run_dir} has no checkpoint {which}. Choose last, or a step from {steps}."
        )
    try:
        return checkpoints.verified(run_dir / checkpoints.FOLDER / str(int(which)))
    except ValueError as error:
        raise RunError(f"In {run_dir}, checkpoint {which} is damaged: {error}.") from error


def of_member(checkpoint: Checkpoint, member: Any) -> Weights:
    count = checkpoint.arrays["health.cause"][0][0]
    if not str(member).isdecimal() or int(member) >= count:
        raise UsageError(f"There is no member {member}: the run has members 0 to {count - 1}.")
    arrays = checkpoint.on_host((PARAMS, MOMENTS, "hyper."))
    return {name: np.asarray(x[int(member)]) for name, x in arrays.items()}


def _read(source: str, warn: Callable[[str], None]) -> Weights:
    if source.endswith(".npz"):
        try:
            with np.load(source) as file:
                return {name: file[name] for name in file if name.startswith((PARAMS, MOMENTS))}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"--init_from={source} cannot be read: {error}.") from error
    folder, _, member = (
        (source, "", "0") if Path(source).exists() or "@" not in source else source.rpartition("@")
    )
    directory.read_config(Path(folder))
    return of_member(open_checkpoint(Path(folder), "last", warn), member)


def average(
    sources: Sequence[str], params: Any, normalized: bool, warn: Callable[[str], None]
) -> Weights:
    """The mean of the sources, which must all fit `params`: one member's shapes."""
    wanted = {name: x.shape for name, x in named(params, PARAMS).items()}
    loaded = [_read(source, warn) for source in sources]
    for source, weights in zip(sources, loaded, strict=True):
        theirs = {name: x.shape for name, x in weights.items() if name.startswith(PARAMS)}
        differing = sorted(
            n for n in wanted.keys() | theirs.keys() if wanted.get(n) != theirs.get(n)
        )
        if differing:
            name = next((n for n in differing if n.endswith("kernel")), differing[0])
            raise UsageError(
                f"--init_from={source} has another network: {name.removeprefix(PARAMS + '.')} is "
                f"{theirs.get(name, 'absent')} there and {wanted.get(name, 'absent')} here. Use "
                "the "
                "same agent, --network and --hidden_sizes, on an env with the same spaces."
            )
        if any(name.startswith(f"{MOMENTS}.observation") for name in weights) != normalized:
            flag = "--nonormalize_obs" if normalized else "--normalize_obs"
            raise UsageError(f"--init_from={source} was trained with {flag}. Use that here too.")
    shared = set.intersection(*map(set, loaded))
    stacks = {
        name: np.stack([weights[name] for weights in loaded]).astype(np.float64) for name in shared
    }
    mean = {name: stack.mean(0) for name, stack in stacks.items()}
    for name in shared:  # The variance of a mixture includes the spread of its means.
        if name.startswith(MOMENTS) and name.endswith(".variance.high"):
            mean[name] = mean[name] + stacks[name.replace(".variance.", ".mean.")].var(0)
    return {name: np.asarray(x, np.float32) for name, x in mean.items()}


def start_from(state: State, agent: Agent, weights: Weights) -> State:
    """Every member starts from these weights, with a fresh optimiser."""
    learner = state.members.learner
    arrays = {
        name: cluster.put(np.broadcast_to(weights[name], x.shape), x.sharding)
        for name, x in named(learner, "learner").items()
        if name in weights
    }
    learner = snapshot.filled(learner, "learner", arrays)
    target = jax.tree.map(lambda x: x.copy(), agent.init_target(learner.params))
    return state._replace(members=state.members._replace(learner=learner._replace(target=target)))
