"""The score of self-play: matches against a random player, and against earlier weights."""

import numpy as np

from jaxrl_e2e.evaluation import episodes, matches
from jaxrl_e2e.program.state import Lineup
from jaxrl_e2e.storage.array_names import filled
from jaxrl_e2e.storage.scores import MATCH_COLUMNS
from jaxrl_e2e.training.hooks.base import Start
from jaxrl_e2e.training.hooks.evaluation import EARLIER, Evaluator, rules_of, weights_of

_OPPONENTS = [f"{EARLIER}.{age}" for age in range(3)]  # From the latest evaluations, newest first.


class SelfPlay(Evaluator):
    """Actions are sampled, since two greedy policies would repeat the same two games."""

    columns = MATCH_COLUMNS

    def __init__(self, start: Start):
        super().__init__(start)
        teams, rules = start.program.update.teams, rules_of(start.config, start.program, False)
        self._random = matches.MatchPlayer(self._env, teams, rules, opponents=None)
        self._earlier = matches.MatchPlayer(self._env, teams, rules, opponents=teams)

    def _play(self, lineup: Lineup, update: int) -> list[np.ndarray]:
        results: list[matches.Results] = []

        def play(player: matches.MatchPlayer, opponent: Lineup | None) -> None:
            """Every match has new games: luck that came back would add up in the ratings."""
            seed = episodes.DURING_TRAINING - (len(_OPPONENTS) + 1) * update - len(results)
            count = self._config.options.eval_episodes
            results.append(
                player.match(lineup._replace(opponent=opponent), count, seed, self._device)
            )

        play(self._random, None)
        ratings = [np.zeros(len(lineup.seed))]
        for name in (name for name in _OPPONENTS if f"{name}.rating" in self.arrays):
            play(self._earlier, filled(lineup, name, self.arrays))
            ratings.append(self.arrays[f"{name}.rating"])
        self._warn_if_cut(results[0].episodes)
        games, points = results[0].own.shape[1], np.array([x.points for x in results])
        random, *others = (x.counts["wins"] / games for x in results)
        earlier_rate = np.mean(others, 0) if others else np.full(len(random), np.nan)
        return [random, earlier_rate, matches.rating(points, games, np.array(ratings))]

    def _keep(self, lineup: Lineup, scores: np.ndarray, step: int) -> None:
        super()._keep(lineup, scores, step)
        arrays = dict(self.arrays)
        for newer, older in zip(_OPPONENTS, _OPPONENTS[1:], strict=False):
            kept = (name for name in self.arrays if name.startswith(f"{newer}."))
            arrays |= {older + name.removeprefix(newer): self.arrays[name] for name in kept}
        newest = weights_of(lineup) | {"rating": scores}
        self.arrays = arrays | {
            f"{_OPPONENTS[0]}.{n}": np.asarray(x) for n, x in newest.items() if x.size
        }
