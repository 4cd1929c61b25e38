"""Games whose answers are known, and exact opponents for Pgx's."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_e2e as rl


class Script(rl.DeviceEnv):
    """Four moves, by players 0, 1, 1 and 0, that pay the mover 1, 2, 4 and 8. Then it is cut."""

    observation_space, action_space = rl.Discrete(5), rl.Discrete(2)
    time_limit = 4

    def __init__(self, hidden=False):
        self.has_hidden_information = hidden

    def reset_one(self, key):
        return 0, rl.TimeStep(0)

    def step_one(self, time, action, key):
        player = jnp.array([0, 1, 1, 0, 1])[time + 1]
        return time + 1, rl.TimeStep(time + 1, 2**time, player=player)


class Nim(rl.DeviceEnv):
    """Take one or two of four stones; the last one wins. The first player wins by taking one."""

    observation_space, action_space = rl.Discrete(5), rl.Discrete(2, start=1)

    def reset_one(self, key):
        return (4, 0), rl.TimeStep(4, action_mask=jnp.ones(2, bool))

    def step_one(self, state, action, key):
        left, player = state[0] - action, 1 - state[1]
        mask = left >= jnp.array([1, 2])
        return (left, player), rl.TimeStep(
            left, left == 0, left == 0, action_mask=mask, player=player
        )


class Recall(rl.DeviceEnv):
    """Each player is shown a coin at its first move. At its second, naming a coin pays 1.

    That is its own coin, or with `asks="other"`, the one that only the opponent has seen.
    """

    observation_space, action_space = rl.Discrete(3), rl.Discrete(2)
    BLANK = 2

    def __init__(self, asks="own"):
        self.shift = int(asks == "other")

    def reset_one(self, key):
        coins = jax.random.randint(key, (2,), 0, 2)
        return (coins, 0), rl.TimeStep(coins[0])

    def step_one(self, state, action, key):
        coins, time = state
        reward = (time >= 2) & (action == coins[(time + self.shift) % 2])
        shown = jnp.where(time == 0, coins[1], self.BLANK)
        return (coins, time + 1), rl.TimeStep(shown, reward, time == 3, player=(time + 1) % 2)


class Sides(rl.DeviceEnv):
    """Two agents are paid for action 0, and the third, ten times as much, for action 1."""

    num_agents, agent_names = 3, ("left_0", "right_0", "left_1")
    observation_space, action_space = rl.Box(-99, 99, (1,)), rl.Discrete(2)
    time_limit = 3

    def _show(self, key):
        return rl.TimeStep(jnp.array([[0], [50], [0]]) + jax.random.normal(key, (3, 1)))

    def reset_one(self, key):
        return 0, self._show(key)

    def step_one(self, state, action, key):
        reward = jnp.array([1, 10, 1]) * (action == jnp.array([0, 1, 0]))
        return state, self._show(key)._replace(reward=reward)


def losing_lines(policy):
    """For each seat at tic-tac-toe, how many of the opponent's lines beat the greedy policy."""
    rows = np.array(
        [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]]
    )

    def count(seat):
        boards, lost = np.zeros((1, 9), int), 0  # 1 is the mover's.
        for ply in range(9):
            if ply % 2 == seat:
                seen = np.stack([boards == 1, boards == -1], -1).reshape(-1, 3, 3, 2)
                games, cells = np.arange(len(boards)), policy.act(seen, action_mask=boards == 0)
            else:
                games, cells = np.nonzero(boards == 0)
            boards = boards[games] + np.eye(9, dtype=int)[cells]
            has_won = (boards[:, rows].sum(-1) == 3).any(-1)
            lost += has_won.sum() * (ply % 2 != seat)
            if not len(boards := -boards[~has_won]):
                break
        return int(lost)

    return [count(0), count(1)]


def kuhn_exploitability(bets, calls):
    """The mean gain of a best response, given for each card the chances to bet and to call."""
    first = second = 0.0
    for own in range(3):
        others = [(np.sign(own - x), bets[x], calls[x]) for x in range(3) if x != own]
        bet = sum(call * 2 * win + 1 - call for win, _, call in others)
        answer = max(sum(2 * win * b for win, b, _ in others), -sum(b for _, b, _ in others))
        first += max(bet, answer + sum(win * (1 - b) for win, b, _ in others))
        checked = [(win, 1 - b, call) for win, b, call in others]
        raised = sum(p * (call * 2 * win + 1 - call) for win, p, call in checked)
        second += answer + max(raised, sum(p * win for win, p, _ in checked))
    return (first + second) / 12


def kuhn_chances(policy):
    """`bets` and `calls`. Pgx shows a card and both stakes, which are the same in either seat."""
    seen = [
        [*np.eye(3)[card], 1, 0, 1 - facing, facing]
        for facing, card in itertools.product((0, 1), range(3))
    ]
    logits = policy.logits(policy.params, np.array(seen), action_mask=np.ones((6, 2), bool))
    return np.asarray(jax.nn.softmax(logits))[:, 0].reshape(2, 3)
