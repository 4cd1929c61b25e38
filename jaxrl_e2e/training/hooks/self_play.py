"""The score of self-play: matches against a random player, and against earlier weights."""

from typing import Any

import numpy as np

from jaxrl_e2e.evaluation import episodes, matches
from jaxrl_e2e.program.state import Member
from jaxrl_e2e.storage.array_names import filled, named
from jaxrl_e2e.storage.scores import MATCH_COLUMNS
from jaxrl_e2e.training.hooks.base import Start
from jaxrl_e2e.training.hooks.evaluation import EARLIER, Evaluator, player_arguments

_OPPONENTS = [f"{EARLIER}.{age}" for age in range(3)]  # From the latest evaluations, newest first.


class SelfPlay(Evaluator):
    """Actions are sampled, since two greedy policies would repeat the same two games."""

    columns = MATCH_COLUMNS

    def __init__(self, start: Start):
        super().__init__(start)
        how = player_arguments(start.config, start.program, greedy=False)
        self._random = matches.MatchPlayer(self._env, None, *how)
        self._earlier = matches.MatchPlayer(self._env, start.program.update.policies, *how)

    def _play(self, members: Member, update: int) -> list[np.ndarray]:
        def how(opponent: int) -> tuple[Any, ...]:
            """Every match has new games: luck that came back would add up in the ratings."""
            seed = episodes.DURING_TRAINING - (len(_OPPONENTS) + 1) * update - opponent
            return self._play_arguments(seed)

        results = [self._random.against(members, None, *how(0))]
        ratings = [np.zeros(len(members.seed))]
        for name in (name for name in _OPPONENTS if f"{name}.rating" in self.arrays):
            earlier = members._replace(
                learner=filled(members.learner, f"{name}.learner", self.arrays),
                hyper=filled(members.hyper, f"{name}.hyper", self.arrays),
            )
            results.append(self._earlier.against(members, earlier, *how(len(results))))
            ratings.append(self.arrays[f"{name}.rating"])
        self._warn_if_cut(results[0].episodes)
        games, points = results[0].own.shape[1], np.array([x.points for x in results])
        random, *others = (x.counts["wins"] / games for x in results)
        earlier_rate = np.mean(others, 0) if others else np.full(len(random), np.nan)
        return [random, earlier_rate, matches.rating(points, games, np.array(ratings))]

    def _keep(self, members: Member, scores: np.ndarray, step: int) -> None:
        super()._keep(members, scores, step)
        arrays = dict(self.arrays)
        for newer, older in zip(_OPPONENTS, _OPPONENTS[1:], strict=False):
            kept = (name for name in self.arrays if name.startswith(f"{newer}."))
            arrays |= {older + name.removeprefix(newer): self.arrays[name] for name in kept}
        newest = {"learner": members.learner, "hyper": members.hyper, "rating": scores}
        self.arrays = arrays | {
            n: np.asarray(x) for n, x in named(newest, _OPPONENTS[0]).items() if x.size
        }
