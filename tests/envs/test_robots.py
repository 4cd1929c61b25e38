"""Playground and Brax, against their raw envs. No task that downloads is built."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import PIL.Image
import pytest
from support import EXAMPLES, TINY, make_env

import jaxrl_e2e as rl
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.envs.suites import playground, robot_video

pytestmark = pytest.mark.slow
CARTPOLE, PENDULUM = "playground/CartpoleBalance", "brax/inverted_pendulum"
KEYS, PUSH = (lambda: jax.random.split(jax.random.key(0), 2)), np.full((2, 1), 0.1, np.float32)


def play(env, steps, params=None):
    """The first state, and the timesteps of two envs that always push."""

    def run():
        first, _ = env.reset(KEYS(), params=params)
        return first, jax.lax.scan(lambda x, _: env.step(x, PUSH, KEYS()), first, length=steps)[1]

    return jax.jit(run)()


@pytest.mark.parametrize(
    ("name", "kwargs", "repeat"),
    [(CARTPOLE, {"action_repeat": 2}, 2), (PENDULUM, {"backend": "positional"}, 1)],
)
def test_steps_are_the_raw_envs_with_its_repeat_and_time_limit(name, kwargs, repeat):
    env = make_env(name, kwargs | {"episode_length": 3 * repeat})
    first, ours = play(env, 4)
    start = jax.tree.map(lambda x: x[0], first[0][0][0])
    step = jax.jit(env.inner.env.step)
    raw = [start := step(start, PUSH[0]) for _ in range(3 * repeat)]
    np.testing.assert_allclose(ours.observation[2, 0], raw[-1].obs, atol=1e-5)
    assert ours.reward[:3, 0].sum() == pytest.approx(float(sum(x.reward for x in raw)), rel=1e-5)
    assert ours.truncated[:, 0].tolist() == [0, 0, 1, 0]
    assert ours.first[3].all()


@pytest.mark.parametrize("name", [CARTPOLE, PENDULUM])
@pytest.mark.long
def test_twice_the_mass_is_half_the_acceleration(name):
    env = make_env(name, params={"mass_scale": [1.0, 2.0], "gravity_scale": 0, "damping_scale": 0})
    seen = play(env, 3, {"mass_scale": jnp.array([1.0, 2.0])})[1].observation
    light, heavy = np.diff(seen[:, :, -2], axis=0)[0]  # The cart's velocity.
    assert light / heavy == pytest.approx(2, rel=0.05)


SLIDER_AND_WHEEL = """
<mujoco>
  <option timestep="0.01" gravity="0 0 0"/>
  <custom>
    <numeric name="spring_mass_scale" data="0.5"/> <numeric name="spring_inertia_scale" data="1"/>
  </custom>
  <worldbody>
    <geom size="1" contype="0" conaffinity="0"/>
    <body><joint name="x" type="slide"/><inertial pos="0 0 0" mass="4" diaginertia="5 5 5"/></body>
    <body><joint name="turn"/><inertial pos="0 0 0" mass="4" diaginertia="5 5 5"/></body>
  </worldbody>
  <actuator><motor joint="x" gear="100"/><motor joint="turn" gear="100"/></actuator>
</mujoco>
"""


def slider_and_wheel(backend):
    """On these backends its mass is 4 ** (1 - 0.5) = 2, and its inertia 5 ** (1 - 1) = 1."""
    from brax.envs import base
    from brax.io import mjcf

    class Pushed(base.PipelineEnv):
        def reset(self, key):
            physics, zero = self.pipeline_init(jnp.zeros(2), jnp.zeros(2)), jnp.zeros(())
            return base.State(physics, physics.qd, zero, zero)

        def step(self, state, action):
            physics = self.pipeline_step(state.pipeline_state, action)
            return state.replace(pipeline_state=physics, obs=physics.qd)

    return Pushed(mjcf.loads(SLIDER_AND_WHEEL), backend)


@pytest.mark.parametrize("backend", ["spring", "positional"])
def test_masses_that_brax_raises_to_a_power_are_scaled_in_full(backend):
    env = make_env(slider_and_wheel, {"backend": backend}, params={"mass_scale": 4.0}).inner

    @jax.jit
    def speeds(key):
        return env.step_one(env.reset_one(key)[0], jnp.full(2, 0.1), key)[1].observation

    impulse = 100 * 0.1 * 0.01
    np.testing.assert_allclose(speeds(KEYS()[0]), [impulse / 8, impulse / 4], rtol=0.01)


@pytest.mark.parametrize("backend", ["spring", "positional"])
def test_damping_is_refused_where_brax_ignores_it(backend):
    params = {"damping_scale": 3.0}
    env = make_env(slider_and_wheel, {"backend": backend}, params=params)  # A stored run opens.
    with pytest.raises(rl.UsageError, match=f"damping_scale.*{backend}.*generalized"):
        env.check_given((), params)


def test_the_physics_never_multiplies_in_less_than_float32():
    env, keys = make_env("playground/CartpoleBalance"), jax.random.split(jax.random.key(0), 1)
    with jax.default_matmul_precision("bfloat16"):
        state, _ = jax.eval_shape(env.reset, keys)
        step = str(jax.make_jaxpr(env.step)(state, np.zeros((1, 1), np.float32), keys))
    assert step.count("dot_general") == step.count("precision=(Precision.HIGHEST") > 0


@pytest.mark.long
def test_a_tasks_randomiser_draws_a_model_for_each_episode(monkeypatch):
    def randomize(model, keys):
        gains = jax.vmap(jax.random.uniform)(keys)[:, None, None] * model.actuator_gainprm
        return model.replace(actuator_gainprm=gains), None

    kwargs = {"domain_randomization": True, "episode_length": 2}
    with pytest.raises(rl.UsageError, match="no randomiser.*mass_scale"):
        make_env(CARTPOLE, kwargs)
    registry = playground._package().registry
    monkeypatch.setattr(registry, "get_domain_randomizer", lambda name: randomize)
    first, steps = play(make_env(CARTPOLE, kwargs, params={"gravity_scale": 0}), 2)
    (gains,) = first[0][0][1].values()
    pushed = np.diff(steps.observation[:, :, -2], axis=0)[0]
    assert gains[0, 0, 0] != gains[1, 0, 0]
    assert pushed[0] / pushed[1] == pytest.approx(float(gains[0, 0, 0] / gains[1, 0, 0]), rel=0.05)


def test_a_task_that_must_download_says_so_first(monkeypatch, tmp_path, capsys):
    def load(*_, **__):
        raise InterruptedError(capsys.readouterr().err)

    package = playground._package()
    monkeypatch.setattr(package._src.mjx_env, "MENAGERIE_PATH", tmp_path / "absent")
    monkeypatch.setattr(package.registry, "load", load)
    with pytest.raises(InterruptedError, match="will now download"):
        playground.make("Go1JoystickFlatTerrain", EnvOptions({}))


@pytest.mark.long
def test_a_task_trains_logs_its_metrics_and_is_filmed():
    flags = dict(env_kwargs={"episode_length": 12}, log_info="reward/upright", total_steps=128)
    run = rl.train(CARTPOLE, **flags, **TINY)
    assert run.config["preset"] == "ppo_playground"
    assert 0.9 < run.metrics["info/reward/upright"][0, -1] <= 1
    try:
        rl.evaluate(run, episodes=1, video="play.gif")
    except rl.UsageError as error:
        assert str(error) == robot_video.NO_OPENGL
        pytest.skip("this machine has no OpenGL")
    with PIL.Image.open("play.gif") as video:
        assert video.n_frames > 1
        assert np.asarray(video.convert("L")).std() > 5


def test_the_go1_policy_needs_only_what_the_robot_can_sense():
    run = rl.train("envpool/Go1JoystickFlatTerrain-v1", total_steps=32, **TINY)
    session = onnxruntime.InferenceSession(run.policy().export("go1.onnx"))
    assert [(x.name, x.shape[1]) for x in session.get_inputs()] == [("observation.state", 48)]


def test_the_guide_ends_with_a_file_that_flies(capsys):
    runpy.run_path(str(EXAMPLES / "deploy.py"))
    *returns, height = (float(x.split(": ")[1]) for x in capsys.readouterr().out.splitlines())
    assert min(returns) > 60
    assert abs(height) < 0.3
