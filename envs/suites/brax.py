"""Brax's envs, on any of its simulators."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np

from jaxrl_e2e.core.settings import Setting
from jaxrl_e2e.core.types import Array
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.envs.suites import robots
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import refuse_unknown, require

_EPISODE_LENGTH = 1000  # The default of `brax.envs.create`.
_BRAX_FIELDS = {
    "mass_scale": ("link.inertia.mass", "link.inertia.i"),
    "damping_scale": ("dof.damping",),
    "motor_scale": ("actuator.gear",),
    "gravity_scale": ("gravity",),
}
_APPROXIMATE = ("spring", "positional")  # The backends that hold free bodies together with forces.


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Brax warns of its future whenever it loads a model, and reports on other simulators."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.filterwarnings("ignore", module="brax|jaxopt")
        yield


@_quietly()
def names() -> list[str]:
    return list(require("brax.envs", "robotics")._envs)


@_quietly()
def make(name: str, options: EnvOptions) -> "BraxEnv":
    envs, kwargs = require("brax.envs", "robotics"), dict(options.kwargs)
    known = [*usercode.arguments_of(envs._envs[name]), "episode_length", "n_frames"]
    refuse_unknown("env argument", kwargs, known)
    length = Setting("env_kwargs episode_length", int, False, None, low=1)
    limit = length.read(kwargs.pop("episode_length", _EPISODE_LENGTH))
    return BraxEnv(envs.get_environment(name, **kwargs), options, limit)


class BraxEnv(robots.RobotEnv):
    """Brax's simulators read other fields of the model than MJX does."""

    model_attribute = "sys"
    scaled_fields = {
        name: fields + _BRAX_FIELDS.get(name, ())
        for name, fields in robots.RobotEnv.scaled_fields.items()
    }

    def __init__(self, env: robots.RawEnv, options: EnvOptions, time_limit: int = _EPISODE_LENGTH):
        limit = getattr(env, "episode_length", time_limit)  # A wrapper's limit.
        super().__init__(robots.without_training_wrappers(env), limit)
        self._action_repeat = getattr(env, "action_repeat", 1)
        backend = getattr(env.unwrapped, "backend", None)
        self._is_approximate = backend in _APPROXIMATE
        if self._is_approximate:
            self._why_unread = {
                "damping_scale": f"Brax's {backend} backend does not read the joints' damping. Use "
                """the backend generalized or mjx, as in --env_kwargs='{"backend": "mjx"}'."""
            }

    def _scaled(self, model: robots.PhysicsModel, name: str, factor: Array) -> robots.PhysicsModel:
        if self._is_approximate and name == "mass_scale":
            # They raise masses and inertias to powers, often 0. The factor must come after that.
            inertia = model.link.inertia
            model = model.tree_replace(
                {
                    "link.inertia.mass": inertia.mass ** (1 - model.spring_mass_scale),
                    "link.inertia.i": inertia.i ** (1 - model.spring_inertia_scale) * np.eye(3),
                    "spring_mass_scale": 0.0,
                    "spring_inertia_scale": 0.0,
                }
            )
        return super()._scaled(model, name, factor)

    def _model_and_poses(self, states: list[robots.RawState]) -> robots.Scene:
        return self._model.mj_model, [{"qpos": x.pipeline_state.q} for x in states]
