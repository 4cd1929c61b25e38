"""Train the game presets, and measure them against exact opponents.

    python benchmarks/run.py games [tic_tac_toe] [connect_four] [kuhn_poker] [simple_tag] ...

Runs are kept in runs/scores. The exact opponents of the small games are in tests/games.py.
"""

import runpy
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_e2e as rl

exact = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "tests/games.py")))


def train(name, env, **flags):
    run = rl.train(env, run_dir=f"runs/scores/{name}", quiet=True, **flags)
    print(f"{name}: {run.summary['steps']:,} steps in {run.summary['seconds']:.0f} s")
    return run


def tic_tac_toe():
    run = train("tic_tac_toe", "pgx/tic_tac_toe", num_seeds=8)
    print(
        "  Lines that beat it, by seed and seat:",
        [exact.losing_lines(run.policy(m)) for m in range(8)],
    )


def kuhn_poker():
    run = train("kuhn_poker", "pgx/kuhn_poker", num_seeds=4)
    each = [exact.kuhn_exploitability(*exact.kuhn_chances(run.policy(m))) for m in range(4)]
    print("  Exploitability by seed:", np.round(each, 4))


def connect_four(count=1000):
    """The search wins at once if it can, avoids losing at once, and else plays at random."""
    run = train("connect_four", "pgx/connect_four")
    print(
        "  Wins against random:",
        rl.evaluate(run, episodes=count, greedy=True)["members"][0]["wins"],
    )
    import pgx

    env, policy, columns = pgx.make("connect_four"), run.policy(), jnp.arange(7)

    def after_each(state):
        return jax.vmap(env.step, (None, 0))(state, columns)

    def search(state, key):
        moved, player = after_each(state), state.current_player
        reply = jax.vmap(after_each)(moved).rewards[..., player].min(1)
        value = moved.rewards[:, player] + reply + 0.5 * jax.random.uniform(key, (7,))
        return jnp.where(state.legal_action_mask, value, -9).argmax()

    def play(key, seat):
        state = env.init(key)
        ours = state.current_player ^ seat

        def move(state, key):
            action = policy.apply(
                policy.params, state.observation, action_mask=state.legal_action_mask
            )
            action = jnp.where(state.current_player == ours, action, search(state, key))
            after = env.step(state, action)
            return after, after.rewards[ours]

        return jax.lax.scan(move, state, jax.random.split(key, 42))[1].sum()

    results = jax.jit(jax.vmap(play))(
        jax.random.split(jax.random.key(0), count), jnp.arange(count) % 2
    )
    print(
        "  Wins, draws and losses against two plies:",
        [int((results == x).sum()) for x in (1, 0, -1)],
    )


def smax():
    for name, is_central in {"smax": False, "smax_central": True}.items():
        run = train(name, "jaxmarl/SMAX_3m", central_critic=is_central)
        print(f"  Wins in the last tenth: {run.metrics['final_info/won'][0, -10:].mean():.3f}")


def teams(name):
    flags = dict(total_steps="600k", gamma=0.9, entropy_coef=0.01)
    if "speaker" in name:  # With more entropy or a lower rate, the two find no language.
        flags |= dict(num_envs=64, rollout_length=16, learning_rate=4e-3, entropy_coef=0.003)
    run = train(name, f"pettingzoo/{name}_v4", **flags)
    trained, against = (
        rl.evaluate(run, episodes=400, against=x)["members"][0] for x in (None, "random")
    )
    for team, score in trained["teams"].items():
        print(f"  {team}: {score:.1f}; its random self: {against['opponent_teams'][team]:.1f}")


MEASURES = {f.__name__: f for f in (tic_tac_toe, connect_four, kuhn_poker, smax)}
MEASURES |= {
    name: lambda name=name: teams(name) for name in ("simple_tag", "simple_speaker_listener")
}

if __name__ == "__main__":
    for name in sys.argv[1:] or MEASURES:
        MEASURES[name]()
