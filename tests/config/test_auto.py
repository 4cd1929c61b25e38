"""What `--preset=auto` chooses, on a CPU and on an accelerator."""

import gymnax
import pytest
from support import TINY, config_of, probe

import jaxrl_e2e as rl
from jaxrl_e2e.config import resolve


class Blank(rl.DeviceEnv):
    """Only its spaces and its time limit matter."""

    def __init__(self, sees=None, takes=None, time_limit=100):
        self.observation_space = sees or rl.Box(-1, 1, (3,))
        self.action_space, self.time_limit = takes or rl.Discrete(2), time_limit

    def reset_one(self, key):
        space = self.observation_space
        return 0, rl.TimeStep(space.low.astype(space.dtype))

    def step_one(self, state, action, key):
        return self.reset_one(key)


def for_train(**flags):
    return resolve.resolve(resolve.read(resolve.Request(flags)), fills_accelerator=True)


@pytest.mark.parametrize("name", ["CartPole-v1", "Breakout-MinAtar", "Asterix-MinAtar"])
def test_an_envs_name_changes_no_setting(name):
    named, unnamed = (config_of(dict(env=env)).flags for env in (name, gymnax.make(name)))
    assert named | {"env": None} == unnamed | {"env": None}


@pytest.mark.parametrize(
    ("time_limit", "repeat", "gamma"),
    [(200, 1, 0.995), (200, 4, 0.98), (3, 1, 0.95), (10**6, 1, 0.9995), (None, 1, 0.998)],
)
def test_the_horizon_is_the_time_limit_in_decisions(time_limit, repeat, gamma):
    flags = dict(env=Blank(time_limit=time_limit), action_repeat=repeat)
    assert config_of(flags).agent.gamma == gamma


@pytest.mark.parametrize("agent", ["dqn", "pqn", "impala"])
@pytest.mark.parametrize(("time_limit", "gamma"), [(50, 0.98), (120, 0.99)])
def test_every_agent_sees_the_end_of_a_short_episode(agent, time_limit, gamma):
    assert config_of(dict(env=Blank(time_limit=time_limit), agent=agent)).agent.gamma == gamma


@pytest.mark.parametrize(
    ("time_limit", "flags", "steps"),
    [
        (2000, {}, 480),
        (500, {}, 0),
        (2000, dict(total_steps="20k"), 0),
        (2000, dict(num_minibatches=1), 0),
    ],
)
def test_a_critic_gets_a_head_start_in_long_episodes_of_a_long_run(time_limit, flags, steps):
    assert config_of(dict(env=Blank(time_limit=time_limit), **flags)).agent.critic_warmup == steps


SEEN = {
    "vector": rl.Box(-1, 1, (3,)),
    "long vector": rl.Box(-1, 1, (300,)),
    "planes": rl.Box(0, 1, (8, 8, 2), "bool"),
    "grid": rl.Box(-1, 1, (8, 8, 2)),
    "pixels": rl.Box(0, 255, (40, 40, 3), "uint8"),
}


@pytest.mark.parametrize("sees", SEEN)
@pytest.mark.parametrize("agent", ["ppo", "impala", "pqn", "sac", "dqn"])
def test_every_agent_gets_settings_that_fit_together_each_with_a_reason(agent, sees):
    config = config_of(dict(env=Blank(SEEN[sees]), agent=agent))
    explained = {name for choice in config.choices if choice.reason for name in choice.values}
    assert set(config.from_preset) == explained
    assert config.agent.normalize_reward
    assert config.num_updates > 100


@pytest.mark.parametrize(
    ("env", "agent", "preset"),
    [
        ("Pong-v5", "ppo", "ppo_atari"),
        ("Pong-v5", "dqn", "dqn_atari"),
        ("envpool/HalfCheetah-v4", "ppo", "auto"),
        ("pgx/tic_tac_toe", "ppo", "ppo_board"),
        ("pgx/connect_four", "ppo", "ppo_connect_four"),
        ("pgx/connect_four", "pqn", "pqn_board"),
        ("pgx/kuhn_poker", "ppo", "ppo_cards"),
        ("pgx/tic_tac_toe", "dqn", "auto"),
    ],
)
def test_a_suites_protocol_and_self_play_keep_their_presets(env, agent, preset):
    assert config_of(dict(env=env, agent=agent, preset="auto")).flags["preset"] == preset


def test_a_given_entropy_weight_is_not_steered():
    assert config_of(dict(env=Blank())).agent.entropy_target
    assert config_of(dict(env=Blank(), entropy_coef=0.1)).agent.entropy_target is None


def test_an_agent_that_acts_in_its_own_way_gets_nothing_that_relies_on_ours():
    class Own(rl.PPO):
        def act(self, model, params, inputs, noise):
            return super().act(model, params, inputs, noise)

    agent = config_of(dict(env=Blank(), agent=Own)).agent
    assert (agent.entropy_target, agent.noise_hold) == (None, None)


def test_flags_that_suit_plain_critics_get_them():
    box = Blank(takes=rl.Box(-1, 1, (4,)))
    sized = config_of(dict(env=box, agent="sac", hidden_sizes="256,256")).agent
    assert (sized.network, sized.critic_sizes) == ("mlp", None)
    assert config_of(dict(env=box, agent="sac", normalize_reward=False)).agent.num_atoms == 1
    assert config_of(dict(env=Blank(), agent="dqn", huber_delta=1)).agent.num_atoms == 1


def test_a_shorter_run_keeps_its_gradient_steps():
    flags = dict(env=Blank(takes=rl.Box(-1, 1, (1,))), agent="sac")
    usual, short = config_of(flags).flags, config_of(flags | dict(total_steps="25k")).flags
    assert short["gradient_steps"] * 25_000 == usual["gradient_steps"] * usual["total_steps"]
    assert short["warmup_steps"] == 1250


def test_the_default_gradient_steps_fit_any_batch():
    flags = dict(env=Blank(), agent="dqn", num_envs=1, rollout_length=5)
    assert config_of(flags).agent.gradient_steps == 1 / 5
    with pytest.raises(rl.UsageError, match="whole number"):
        config_of(flags | dict(gradient_steps=1 / 16))


def test_muon_gets_ten_times_adams_rate():
    adam, muon = (config_of(dict(env=Blank(), optimizer=x)).agent for x in ("adam", "muon"))
    assert muon.learning_rate == pytest.approx(10 * adam.learning_rate)


def test_a_run_resumes_with_the_preset_auto_whatever_that_chose():
    flags = dict(env=probe("Drift"), run_dir="r", **TINY)
    rl.train(**flags, preset="ppo_classic", total_steps=32)
    assert rl.train(**flags, preset="auto", total_steps=64).config["preset"] == "ppo_classic"


@pytest.mark.parametrize(
    ("flags", "envs", "steps"),
    [
        ({}, 4096, 64_000_000),
        (dict(num_seeds=8, gamma="0.9,0.99"), 256, 4_000_000),
        (dict(num_seeds=128), 32, 500_000),
        (dict(total_steps="2500k"), 128, 2_500_000),
        (dict(num_envs=8), 8, 500_000),
        (dict(preset="ppo_classic"), 16, 500_000),
        (dict(env="envpool/CartPole-v1"), 16, 500_000),
        (dict(env="Pong-v5"), 64, 10_000_000),
        (dict(env="Pong-v5", total_steps="50M"), 128, 50_000_000),
        (dict(env=Blank(SEEN["pixels"])), 1024, 128_000_000),  # A rollout is then 0.6 GiB.
        (dict(target=None), 32, 500_000),
    ],
)
def test_a_run_grows_to_fill_a_card(flags, envs, steps):
    config = for_train(**dict(env="CartPole-v1", dry_run=True, target="h100") | flags)
    assert (config.agent.num_envs, config.options.total_steps) == (envs, steps)


@pytest.mark.parametrize(("env", "agent"), [("Pendulum-v1", "sac"), ("Pong-v5", "ppo")])
def test_growing_costs_no_gradient_steps(env, agent):
    def gradient_steps(target):
        config = for_train(env=env, agent=agent, dry_run=True, target=target)
        flags = config.flags
        per_update = flags.get("num_minibatches") or flags["gradient_steps"] * flags["batch_size"]
        return config.num_updates * per_update, flags["num_envs"]

    (on_cpu, few), (on_card, many) = gradient_steps(None), gradient_steps("h100")
    assert many == 8 * few
    assert on_card == pytest.approx(on_cpu, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "points"),
    [({}, True), ({"env": "Breakout-v5"}, False), ({"preset": "ppo_pong"}, False)],
)
def test_pong_on_a_cpu_points_to_its_small_preset(flags, points):
    reasons = [choice.reason for choice in for_train(**{"env": "Pong-v5"} | flags).choices]
    assert any("--preset=ppo_pong_small" in reason for reason in reasons) == points
