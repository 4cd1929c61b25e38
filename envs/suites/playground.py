"""MuJoCo Playground's tasks, on MJX."""

import contextlib
import io
from types import ModuleType
from typing import Any

from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.envs.suites import robots
from jaxrl_e2e.system.errors import UsageError, refuse_unknown, require
from jaxrl_e2e.system.streams import warn

RANDOMIZE = "domain_randomization"  # The env argument that turns a task's randomiser on.


def _package() -> ModuleType:
    with contextlib.redirect_stdout(io.StringIO()):  # It reports on simulators that we do not use.
        return require("mujoco_playground", "robotics")


def names() -> list[str]:
    return list(_package().registry.ALL_ENVS)


def family(name: str) -> str:
    return "playground" if name in _package().dm_control_suite.ALL_ENVS else "robot"


def make(name: str, options: EnvOptions) -> "PlaygroundEnv":
    """The env arguments are keys of the task's config, with dots for nested ones."""
    package, overrides = _package(), {"impl": "jax", **options.kwargs}
    randomizer = None
    if overrides.pop(RANDOMIZE, False):
        with contextlib.redirect_stdout(io.StringIO()):
            randomizer = package.registry.get_domain_randomizer(name)
        if randomizer is None:
            raise UsageError(
                f"playground/{name} has no randomiser. In place of {RANDOMIZE}, use ranges: "
                """--env_params='{"mass_scale": "uniform(0.8,1.2)"}'."""
            )
    known = _keys_of(package.registry.get_default_config(name).to_dict())
    refuse_unknown("env argument", overrides, [*known, RANDOMIZE])
    if overrides["impl"] != "jax" or overrides.get("vision"):
        raise UsageError("Playground runs here on MJX's JAX simulator. Leave out impl and vision.")
    folder = package._src.mjx_env.MENAGERIE_PATH
    if family(name) == "robot" and not folder.exists():
        warn(
            f"playground/{name} needs MuJoCo Menagerie's robot models, which Playground will now "
            f"download with git into {folder}. That happens once, and needs the network."
        )
    return PlaygroundEnv(
        package.registry.load(name, config_overrides=overrides), options, randomizer
    )


def _keys_of(config: dict[str, Any]) -> list[str]:
    nested = (
        f"{key}.{x}"
        for key, part in config.items()
        if isinstance(part, dict)
        for x in _keys_of(part)
    )
    return [*config, *nested]


class PlaygroundEnv(robots.RobotEnv):
    model_attribute = "_mjx_model"

    def __init__(
        self, env: robots.RawEnv, options: EnvOptions, randomizer: robots.Randomizer | None = None
    ):
        config = env.unwrapped._config
        super().__init__(robots.without_training_wrappers(env), config.episode_length, randomizer)
        self._action_repeat = config.get("action_repeat", 1)

    def _model_and_poses(self, states: list[robots.RawState]) -> robots.Scene:
        fields = "qpos", "mocap_pos", "mocap_quat"
        return self.env.mj_model, [{name: getattr(x.data, name) for name in fields} for x in states]
