"""From a config to a program on a mesh."""

import dataclasses
from collections.abc import Sequence

import jax

from jaxrl_e2e import backend
from jaxrl_e2e.backend import cluster
from jaxrl_e2e.backend import mesh as meshes
from jaxrl_e2e.backend.tuning import Workload
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.options import compiler_options
from jaxrl_e2e.core import spaces
from jaxrl_e2e.program.shapes import Shapes, infer_shapes
from jaxrl_e2e.program.sharded import ShardedProgram
from jaxrl_e2e.program.team import Team
from jaxrl_e2e.program.update import Update
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.formatting import readable_bytes
from jaxrl_e2e.training import effects, memory
from jaxrl_e2e.training.demonstrations import replay as demonstrations


def update(config: Config, platform: str) -> Update:
    """The update for one device that holds all members and envs."""
    built = _update(config, platform)
    if not config.stored:
        effects.check(config, built)
    return built


def _update(config: Config, platform: str) -> Update:
    env, teams = config.env, {name: _team(config, name, platform) for name in config.env.teams}
    shapes = infer_shapes(env, teams, config.member_settings.hyper)
    perf = backend.tuning_for(platform).configure(_workload(config, shapes))
    return Update(env, teams, shapes, perf, env_groups=_env_groups(config, platform, 1))


def _team(config: Config, name: str, platform: str) -> Team:
    env, agent = config.env.teams[name], config.for_team(name).agent
    samples = config.batch_size * env.num_agents
    if samples >= 2**31:
        parts = spaces.leaves(env.observation_space)
        size = samples * (4 + sum(part.low.size * part.stored_dtype.itemsize for part in parts))
        raise UsageError(
            f"A rollout of {samples:,} samples would need over {readable_bytes(size)} of memory. "
            "Lower --num_envs or --rollout_length."
        )
    return Team(
        name=name,
        number=list(config.env.teams).index(name),
        agent=agent,
        model=agent.model(env.observation_space, env.action_space, platform),
        own_floats=config.own_floats(name),
        learns=name not in (config.options.frozen_teams or ()),
        logs=demonstrations.load(config) if name == config.env.scored_team else None,
    )


def program(config: Config, devices: Sequence[jax.Device]) -> ShardedProgram:
    """The program on the best mesh of these devices, not yet compiled."""
    platform, options = devices[0].platform, config.options
    single = update(config, platform)
    workload = _workload(config, single.shapes)
    envs = _simulators(config) // (single.env_groups if options.env_groups else 1)

    def on_mesh(max_data: int, max_devices: int) -> ShardedProgram:
        widths = (team.minibatches.indices.shape[1] for team in single.shapes.teams.values())
        max_data = min(max_data, *widths)
        mesh = meshes.build(devices, config.num_members, envs, options.mesh, max_data, max_devices)
        axes = meshes.MeshAxes.of(mesh)
        perf = backend.tuning_for(platform).configure(workload, axes)
        perf.compiler_options.update(compiler_options(options, platform))
        groups = int(cluster.gather_numbers([_env_groups(config, platform, axes.data)]).min())
        sharded = dataclasses.replace(single, perf=perf, axes=axes, env_groups=groups)
        return ShardedProgram(sharded, mesh, config.member_settings)

    chosen = on_mesh(single.perf.max_data_devices, single.perf.max_devices)
    if platform != "cpu" and cluster.gather_numbers([memory.share(config, chosen)]).max() > 1 / 2:
        chosen = on_mesh(len(devices), len(devices))  # For their memory, if not for their speed.
    if not options.target:
        cluster.together(lambda: memory.check(config, chosen))
    return chosen


def _simulators(config: Config) -> int:
    """Of one member. One cannot be split between devices or groups."""
    return config.agent.num_envs // config.env.envs_per_simulator


def _env_groups(config: Config, platform: str, data_devices: int) -> int:
    env, asked, envs = config.env, config.options.env_groups, _simulators(config) // data_devices
    if asked == 2 and not env.is_hosted:
        raise UsageError(
            f"--env_groups=2 is for host envs, but {config.flags['env']} runs on the device. "
            "Leave the flag out."
        )
    if asked == 2 and envs % 2:
        raise UsageError(f"--env_groups=2 needs an even --num_envs, or of vector envs, not {envs}.")
    can_overlap = env.is_hosted and envs % 2 == 0 and env.host.has_workers
    return asked or (backend.tuning_for(platform).env_groups if can_overlap else 1)


def _workload(config: Config, shapes: Shapes) -> Workload:
    team, steps = shapes.scored, len(shapes.scored.trajectory.valid)
    return Workload(
        weights=team.num_weights,
        inputs=spaces.size(config.env.scored.observation_space),
        has_convolutions=team.loss_costs.convolutions > 0,
        members=config.num_members,
        slots=config.num_members * config.agent.num_envs * config.env.num_agents,
        minibatch_samples=team.minibatch_samples,
        is_hosted=config.env.is_hosted,
        step_operations=shapes.rollout_costs.operations / steps,
        step_elements=shapes.rollout_costs.elements / steps,
        sample_bytes=team.sample_bytes,
    )
