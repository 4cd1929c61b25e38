"""Pgx, JaxMARL and PettingZoo, against their raw envs."""

import gymnasium
import jax
import numpy as np
import pettingzoo
import pytest
from support import TINY, Compiled, make_env

import jaxrl_e2e as rl
from jaxrl_e2e.envs import check
from jaxrl_e2e.envs.host import turns
from jaxrl_e2e.envs.suites import pettingzoo as named

HOSTED = [
    name for name, (_, spec) in named._specs().items() if spec.namespace in ("mpe", "classic")
]


def random_play(env, steps=64):
    blocks = [x for _, x in check.RandomPlayer(env, 4).play(0, steps)]
    env.close()
    return jax.tree.map(lambda *x: np.concatenate([part[:-1] for part in x]), *blocks)


@pytest.mark.parametrize("name", ["pgx/tic_tac_toe", "pettingzoo/tictactoe_v3"])
def test_the_mover_sees_the_board_and_only_a_winning_move_pays(name):
    steps = random_play(make_env(name))
    (boards,), is_over = jax.tree.leaves(steps.observation), steps.terminated
    own, other = np.moveaxis(boards.sum((2, 3), dtype=int), -1, 0)
    assert (other - own == steps.player)[~is_over].all()  # The second player is a stone behind.
    assert set(steps.reward[is_over & (own + other < 9)]) == {1}
    assert not steps.reward[~is_over].any()


def test_a_player_may_move_twice_and_lose_on_the_own_move():
    steps = random_play(make_env("pgx/leduc_holdem"))
    assert set(steps.observation) == {"observation", "world_state"}
    assert steps.reward.min() < 0 < steps.reward.max()
    assert ((steps.player[1:] == steps.player[:-1]) & ~steps.done[1:] & ~steps.first[1:]).any()


def test_a_python_game_must_have_two_players_with_opposite_rewards():
    with pytest.raises(rl.UsageError, match="3 players"):
        rl.train("pettingzoo/texas_holdem_v4", env_kwargs={"num_players": 3})
    game = turns.TurnBased(pettingzoo.make("aec", "classic/tictactoe-v3"))
    game.reset(0)
    game.step(np.array(4))
    with pytest.raises(rl.UsageError, match="must sum to zero"):
        game.step(np.array(4))  # An illegal move pays -1 and 0.


class DealtGame(pettingzoo.AECEnv):
    """Two cards are dealt, each player moves, and the second wins. Its limit counts the cards."""

    metadata, possible_agents = {"name": "dealt"}, ["first", "second"]

    def observation_space(self, agent):
        return gymnasium.spaces.Box(0, 2, (1,))

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    def observe(self, agent):
        return np.float32([self.moves])

    def reset(self, seed=None):
        self.agents, self.moves, self.game_length = self.possible_agents, -1, 1
        self.step(None)

    def step(self, action):
        self.moves, self.game_length = self.moves + 1, self.game_length + 1
        self.agent_selection, is_over = self.agents[self.moves % 2], self.moves == 2
        self.rewards, self.infos = {"first": -is_over, "second": +is_over}, {}
        self.terminations = dict.fromkeys(self.agents, is_over)
        self.truncations = dict.fromkeys(self.agents, self.game_length > 2)


class OpenSpielCompatibilityV0(DealtGame):
    """The name of Shimmy's class, which has that fault."""


def test_a_game_of_shimmys_is_played_to_its_result():
    steps = random_play(make_env(OpenSpielCompatibilityV0))
    assert set(steps.reward[steps.done]) == {1}
    assert not steps.truncated.any()


def test_another_game_that_is_always_cut_at_its_first_move_is_refused():
    with pytest.raises(rl.UsageError, match="truncates every game at the first move"):
        make_env(DealtGame)


def test_hanabi_is_played_until_its_cards_run_out():
    game = turns.TurnBased(pettingzoo.make("aec", "classic/hanabi-v5"))
    (seen, _), is_over = game.reset(0), False
    while not is_over:  # The longest game: a hint whenever one is allowed, and else a discard.
        legal = np.flatnonzero(seen["action_mask"])
        seen, _, terminated, truncated, _ = game.step(legal[-1] if legal[-1] >= 10 else legal[0])
        is_over = terminated or truncated
    assert game.env.unwrapped.hanabi_env.game_state.is_terminal()


@pytest.mark.parametrize("flags", [dict(frame_stack=2), dict(memory="gru")])
def test_a_hanabi_player_cannot_look_back_at_the_partners_view(flags):
    with pytest.raises(rl.UsageError, match="one slot plays both sides"):
        rl.train("pettingzoo/hanabi_v5", **flags)


@pytest.mark.parametrize("name", ["bridge_bidding", "sparrow_mahjong"])
def test_a_game_of_more_players_is_refused(name):
    with pytest.raises(rl.UsageError, match="more than two players"):
        make_env(f"pgx/{name}")


@pytest.mark.parametrize("name", HOSTED)
def test_every_mpe_and_classic_env_opens_without_a_wrapper(name):
    env = make_env(f"pettingzoo/{name}", central_critic=name.startswith("simple_tag"))
    is_cooperative = name.startswith(("simple", "collect", "rps", "hanabi"))
    assert env.has_turns != is_cooperative
    assert env.is_hosted
    assert bool(env.named_teams) == any(
        x in name for x in ("adversary", "crypto", "push", "speaker", "tag", "world", "collect")
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["pettingzoo/leduc_holdem_v4", "pettingzoo/simple_tag_v4", "pgx/minatar-breakout"]
)
def test_a_suites_env_trains(name):
    run = rl.train(name, total_steps=256, log_every=256, **TINY)
    assert run.metrics["episodes"].sum() > 0
    assert np.isfinite(run.metrics["loss"]).all()
    assert ("rating" in run.metrics) == ("leduc" in name)


@pytest.mark.slow
def test_jaxmarl_teams_get_the_raw_envs_observations_and_time_limit():
    run = Compiled(env="jaxmarl/MPE_simple_speaker_listener_v4", policy_lag=1, **TINY).advance(1)
    raw = run.config.env.inner.env
    state = jax.tree.map(lambda x: x[0, 0], run.state.env[0][0])
    for team, agent in zip(("speaker", "listener"), raw.agents, strict=True):
        ours = run.state.teams[team].slots.actor.timestep.observation[0, 0]
        np.testing.assert_allclose(ours, raw.get_obs(state)[agent], atol=1e-6)
    rollout = run.advance(3).state.teams["listener"].pending
    assert not rollout.valid.all()
    assert not rollout.terminated.any()


@pytest.mark.slow
def test_a_dead_smax_unit_stays_in_the_episode_with_one_legal_action():
    steps = random_play(make_env("jaxmarl/SMAX_3m", central_critic=True, logged_info=("won",)))
    is_dead = (steps.action_mask.sum(-1) == 1) & ~steps.done
    assert is_dead.any()
    assert steps.terminated.any()
    assert not np.nanmax(steps.info["won"])
    assert steps.observation["world_state"].shape[-1] == 72
