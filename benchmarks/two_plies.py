"""Matches against a search of two plies, in a Pgx game.

It wins at once if it can, avoids losing at once, and else plays at random.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxrl_e2e.config.options import Options
from jaxrl_e2e.evaluation import episodes, matches, played_env, trained
from jaxrl_e2e.program.acting.actors import Decision, RandomActor


@dataclasses.dataclass(frozen=True)
class TwoPlies(RandomActor):
    game: object
    plans = True

    def act(self, state, noise):
        def after_each(position):
            return jax.vmap(self.game.step, (None, 0))(position, jnp.arange(self.head.size))

        def choose(position, noise):
            moved, player = after_each(position), position.current_player
            reply = jax.vmap(after_each)(moved).rewards[..., player].min(1)
            value = moved.rewards[:, player] + reply + 0.5 * jax.nn.sigmoid(noise)
            return jnp.where(position.legal_action_mask, value, -9).argmax().astype(jnp.int32)

        (position, _), _ = state.env
        return Decision(jax.vmap(jax.vmap(choose))(position, noise)), state


class Player(matches.MatchPlayer):
    def _actors(self, lineup, env_index):
        ((name, match),) = super()._actors(lineup, env_index).items()
        opponent = TwoPlies(match.theirs.head, match.theirs.seed, self._env.inner.env)
        return {name: dataclasses.replace(match, theirs=opponent)}


def play(run, games=1000, simulations=0):
    """The wins, draws and losses of each member's greedy policy, half of them in each seat."""
    loaded = trained.load(run, "last", trained.Code(), "cpu")
    env = played_env.open_env(loaded, *played_env.env_of(loaded, Options()))
    width = episodes.default_width(env, simulations)
    rules = episodes.Rules(greedy=True, max_steps=1000, width=width, simulations=simulations)
    player = Player(env, loaded.all_teams, rules, opponents=None)
    counts = player.match(loaded.lineup, games, 0, jax.devices()[0]).counts
    return {name: x.tolist() for name, x in counts.items()}
