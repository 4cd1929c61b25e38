"""Connect Four by self-play, from each agent's default for it, with and without a tree search."""

import two_plies
from results import each

import jaxrl_e2e as rl

SEEDS, GAMES, SIMULATIONS = 4, 1000, 64
ROWS = {"ppo": "PPO", "alphazero": "AlphaZero"}


def train(agent):
    """Evaluations are off, so that the time is that of learning."""
    flags = dict(num_seeds=SEEDS, eval_every=0, run_dir=f"../{agent}/run", quiet=True)
    return rl.train("pgx/connect_four", agent, **flags)


def measure(row):
    run, opponent = train(row), train("ppo")
    result = {name: run.summary[name] for name in ("steps", "seconds")}
    for simulations in (0, SIMULATIONS):
        flags = dict(episodes=GAMES, against=str(opponent.run_dir), simulations=simulations)
        members = rl.evaluate(run, **flags)["members"]
        result[str(simulations)] = dict(
            two_plies=two_plies.play("run", GAMES, simulations)["wins"],
            points=[float(member["wins"] + member["draws"] / 2) for member in members],
        )
    return result


def table(measured):
    yield (
        "Agent",
        "Steps",
        "Training",
        "Simulations",
        "Wins against two plies",
        "Points against PPO",
    )
    for row, result in measured.items():
        first = ROWS[row], f"{result['steps'] / 1e6:.0f}M", f"{result['seconds']:.0f} s"
        for simulations, cells in ((0, first), (SIMULATIONS, [""] * 3)):
            played = result[str(simulations)]
            yield *cells, simulations, each(played["two_plies"], "d"), each(played["points"], ".0f")
