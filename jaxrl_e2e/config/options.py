"""The settings of a run that are not the agent's."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxrl_e2e.backend import resources, targets, xla_options
from jaxrl_e2e.backend.placement import Placement
from jaxrl_e2e.backend.tuning import CompilerOptions
from jaxrl_e2e.core import sets
from jaxrl_e2e.core.settings import Json, setting
from jaxrl_e2e.envs.options import EnvOptions

_what = functools.partial(setting, group="What to train")
_logs = functools.partial(setting, group="Logs and checkpoints")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Invocation(Placement):
    """The settings of one invocation. A resume never inherits these."""

    max_minutes: float | None = _logs(None, "Save and stop after this long.", above=0, static=True)
    quiet: bool = _logs(False, "Print only warnings.")
    trust_code: bool | None = _logs(
        None, "Allow the code and programs that a run names. Default: only if you trained it here."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Invocation):
    """All of a run's flags that are not its agent's."""

    agent: Any = _what("ppo", "ppo, impala, sac, pqn, dqn, alphazero or file.py:attr.")
    env: Any = _what(None, "A name such as CartPole-v1 or envpool/Pong-v5, or file.py:attr.")
    env_kwargs: Json | None = _what(None, "The env's arguments, as a JSON object.")
    env_params: Json | None = _what(
        None,
        "An on-device env's parameters, as a JSON object. A list is a sweep, uniform(A,B) is drawn "
        "for each episode, and linear(A,B) is a curriculum.",
    )
    env_python: str | None = _what(
        None,
        "Another Python, 3.9 or later, under which the env runs. It needs only NumPy and the env.",
    )
    action_repeat: int = _what(1, "Env steps for which an action is held.", low=1, high=1024)
    frame_stack: int = _what(1, "How many of the latest observations are shown.", low=1, high=1024)
    drop_obs: tuple[str, ...] = _what((), "Parts of a dict or tuple observation to leave out.")
    max_items: int | None = _what(
        None,
        "Read a Gymnasium Sequence in the observation as a set of up to this many items.",
        low=1,
        high=sets.MOST_ITEMS,
    )
    stagger_starts: bool = _what(False, "Spread the envs over their time limit before training.")
    mask_actions: bool = _what(True, "Use the env's action mask, if it has one.")
    correct_spaces: bool = _what(True, "Correct the spaces and masks of Navix and EnvPool.")
    enforce_time_limit: bool = _what(True, "Truncate episodes at a DeviceEnv's time_limit.")
    agent_index: bool = _what(False, "Show each agent its own index, and a player its seat.")
    central_critic: bool = _what(
        False,
        "With several agents, the critic sees the env's state, or else all their observations.",
    )
    teams: Json | None = _what(
        None,
        """Team names by patterns of agents, as {"adversary_*": "predators", "*": "prey"}. Each """
        "team has a policy. Default: one for each distinct pair of spaces.",
    )
    team: str | None = _what(
        None, "The team by whose return members are ranked. Default: the first that learns."
    )
    team_settings: Json | None = _what(
        None, """Float settings that differ by team, as {"prey": {"learning_rate": 0.001}}."""
    )
    frozen_teams: Json | None = _what(
        None,
        """Teams that keep another run's weights, as {"prey": "DIR"}, DIR@MEMBER or FILE.npz.""",
    )
    preset: str | None = _what(
        "auto", "auto chooses settings that suit the env. Or tuned ones by name, or none."
    )
    total_steps: int = _what(500_000, "Env steps per member, as 500000, 5e5 or 500k.", low=0)
    seed: int = _what(0, "The first member's seed.", low=0, high=2**31 - 1)
    num_seeds: int = _what(1, "Seeds for each setting of the hyperparameters.", low=1, high=2**20)
    init_from: tuple[str, ...] = _what(
        (),
        "Start from the weights of DIR, DIR@MEMBER or FILE.npz; several are averaged.",
        path=True,
    )
    demonstrations: str | None = _what(
        None,
        "Logged steps to learn from: FILE.npz with the arrays of rl.rollout, or minari/ID. With "
        "--total_steps=0, the run learns from nothing else.",
        path=True,
    )

    run_dir: str | None = _logs(
        None, "The run's folder. A run in it is resumed. Default: new, under runs/.", path=True
    )
    label: str | None = _logs(None, "The run's name in reports.")
    log_every: int | None = _logs(
        None,
        "Env steps between log points. Default: 1% of the run, and in self-play 5%.",
        low=1,
    )
    log_info: tuple[str, ...] = _logs((), "Keys of the env's info to log.")
    eval_every: int | None = _logs(
        None,
        "Env steps between evaluations; 0 for none. Default: none; in self-play, each log point.",
        low=0,
    )
    eval_episodes: int = _logs(
        10,
        "Episodes per member in each evaluation. In self-play, if unset: 512 for each "
        "opponent, or 16 on the host.",
        low=1,
        high=2**20,
    )
    eval_max_steps: int = _logs(100_000, "The most steps of an evaluation's episode.", low=1)
    wandb: str | None = _logs(None, "Also log to this Weights & Biases [ENTITY/]PROJECT.")
    checkpoint_secs: float = _logs(60.0, "Seconds between checkpoints.", low=0, static=True)
    keep_checkpoints: int = _logs(3, "How many of the newest checkpoints to keep.", low=1)
    env_timeout: float = setting(
        300.0,
        "Seconds that a Python env's step or reset may take.",
        above=0,
        static=True,
        group="Hardware",
    )
    deterministic: bool = setting(
        False,
        "On a GPU, use only kernels that repeat exactly, as an exact resume needs.",
        group="Hardware",
    )


PER_INVOCATION = frozenset(field.name for field in dataclasses.fields(Invocation))
# The flags that do not shape what is learned, and so may change on a resume.
OPERATIONAL = PER_INVOCATION | {"run_dir", "log_every", "wandb", "env_timeout", "deterministic"}
OPERATIONAL |= {
    "label",
    "env_python",
    "eval_every",
    "eval_episodes",
    "eval_max_steps",
    "checkpoint_secs",
    "keep_checkpoints",
}
CODE_FLAGS = ("env", "agent", "network", "optimizer")  # Those that may name the user's own code.


def platform_of(options: Options) -> str:
    """That for which a run is compiled. JAX must have started."""
    if options.target:
        return targets.platform_of(options.target)
    return options.platform or jax.default_backend()


def env_options(
    options: Options, given: Options | None = None, agent_info: Sequence[str] = ()
) -> EnvOptions:
    """How a run opens its env.

    Args:
        options: All of its flags.
        given: Those that the user has just given. The env refuses arguments that have no effect.
        agent_info: The agent's `info_keys`.
    """
    return EnvOptions(
        kwargs=options.env_kwargs or {},
        params=options.env_params,
        given_kwargs=tuple(given.env_kwargs or ()) if given else (),
        given_params=given.env_params if given else None,
        logged_info=tuple(options.log_info),
        agent_info=tuple(agent_info),
        agent_index=options.agent_index,
        mask_actions=options.mask_actions,
        action_repeat=options.action_repeat,
        frame_stack=options.frame_stack,
        drop_obs=options.drop_obs,
        max_items=options.max_items,
        stagger_starts=options.stagger_starts,
        central_critic=options.central_critic,
        teams=options.teams or {},
        team=options.team,
        frozen_teams=tuple(options.frozen_teams or ()),
        named_teams=(
            *filter(None, [options.team]),
            *(options.frozen_teams or ()),
            *(options.team_settings or ()),
        ),
        workers=resources.usable_cores() if options.env_workers is None else options.env_workers,
        are_workers_given=options.env_workers is not None,
        python=options.env_python or None,
        seed=options.seed,
        platform=platform_of(options),
        timeout=options.env_timeout,
        correct_spaces=options.correct_spaces,
        enforce_time_limit=options.enforce_time_limit,
    )


def compiler_options(options: Options, platform: str) -> CompilerOptions:
    """Those that the flags ask for. Choosing deterministic kernels takes a card."""
    is_deterministic = options.deterministic and platform == "gpu" and not options.target
    return (xla_options.DETERMINISTIC if is_deterministic else {}) | (options.xla_options or {})
