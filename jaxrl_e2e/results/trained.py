"""A run's agent, network and weights, rebuilt from its directory alone."""

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_e2e import settings, spaces, usercode
from jaxrl_e2e.agents import catalog
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program import normalizers
from jaxrl_e2e.program.members import bind
from jaxrl_e2e.program.state import Member
from jaxrl_e2e.run import checkpoints, directory, snapshot, weights
from jaxrl_e2e.run.console import warn
from jaxrl_e2e.types import Tree


@dataclasses.dataclass(frozen=True)
class Trained:
    folder: Path
    config: dict[str, Any]
    agent: Agent
    model: Model
    members: Member  # On the host.
    arrays: weights.Weights

    def one(self, member: Any) -> tuple[Agent, Model, Tree]:
        """A member's agent, its model with its normalisers, and its weights."""
        number = weights.check_member(self.arrays, member)
        own = jax.tree.map(lambda x: x[number], self.members)
        return *bind(self.agent, self.model, own), own.learner.params


def load(
    run_dir: str | os.PathLike[str],
    checkpoint: str | int,
    platform: str | None = None,
    **flags: Any,
) -> Trained:
    """`flags` override the run's. It imports the user's code only for a custom network."""
    folder = Path(run_dir).expanduser().absolute()
    config = directory.read_config(folder) | flags
    arrays = weights.of_run(folder, checkpoint, warn)
    needed = [config["agent"]] * config["own_network"] + [config["network"]]
    for reference in filter(usercode.is_reference, needed):
        print(f"Importing {reference}, which this policy's network needs.", file=sys.stderr)
    cls, _ = catalog.find(config["agent" if config["own_network"] else "base_agent"])
    agent = settings.make(cls, config)
    seen, taken = (spaces.from_json(config["spaces"][role]) for role in ("observation", "action"))

    blank = spaces.map_leaves(lambda _, part: np.zeros((1, *part.shape), part.stored_dtype), seen)
    moments = jax.eval_shape(lambda: normalizers.init(agent, seen, blank, lambda x: x))
    hyper = checkpoints.nested(arrays, "hyper")
    members = Member.acting(
        config["seed"] + np.arange(len(arrays["step"])) % config["num_seeds"],
        {name: x for name, x in hyper.items() if name in settings.describe(cls)},
        checkpoints.nested(arrays, weights.PARAMS),
        snapshot.filled(moments, weights.MOMENTS, arrays),
    )
    model = agent.model(seen, taken, platform or jax.default_backend())
    return Trained(folder, config, agent, model, members, arrays)
