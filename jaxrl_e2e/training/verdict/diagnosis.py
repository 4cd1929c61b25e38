"""What went wrong in a run, as far as its logs and its baselines show, and what to try next."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.types import ENV_PREFIX
from jaxrl_e2e.evaluation.baselines import IDLE, RANDOM, Baseline
from jaxrl_e2e.program.metrics import EPISODE_COST
from jaxrl_e2e.storage.scores import COST_TOLERANCE, PER_STEP, RATING, RETURN
from jaxrl_e2e.system.formatting import number, plural
from jaxrl_e2e.training.verdict import curves
from jaxrl_e2e.training.verdict.commands import Commands
from jaxrl_e2e.training.verdict.curves import FEWEST_POINTS, Curve, Estimate
from jaxrl_e2e.training.verdict.headline import best_setting, by_setting

_GREEDY, _LENGTH = "eval_return", "episode_length"
_FEWEST_ENDS = 5  # Log points with episodes, for the ends of two curves to be compared.
_EXPLORATION = "epsilon", "entropy_coef"
COLUMNS = "member", "step", "episodes", RETURN, PER_STEP, RATING, _GREEDY, _LENGTH, *_EXPLORATION


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that a diagnosis rests on.

    Attributes:
        members: As in summary.json.
        columns: [members, log points] Those of `COLUMNS` that the run logs.
        baselines: By the number of a member, those that were measured with its env parameters.
        is_finished: Whether the run took all its steps.
        is_contest: Whether a return also depends on how well an opponent has learned.
        starts_trained: Whether its first weights came from another run, or from pretraining.
        num_agents: Whose mean a logged reward is.
        time_limit: The env's, if it states one.
        is_shorter_than_episode: Whether no env can have reached its time limit.
        eval_episodes: Behind each greedy return.
    """

    members: Sequence[Json]
    columns: Mapping[str, np.ndarray]
    baselines: Mapping[int, Mapping[str, Baseline]] = dataclasses.field(default_factory=dict)
    is_finished: bool = True
    is_contest: bool = False
    starts_trained: bool = False
    num_agents: int = 1
    time_limit: int | None = None
    is_shorter_than_episode: bool = False
    eval_episodes: int = 10


def diagnose(evidence: Evidence, commands: Commands) -> list[Json]:
    """The findings, each with a `code` and a `text`. No code comes twice.

    A sweep is meant to have bad settings. So it is judged by its best, for each set of the env's
    parameters.
    """
    members = evidence.members
    swept = [n for n, x in members[0]["hyper"].items() if any(m["hyper"][n] != x for m in members)]

    def setting_of(member: Json) -> Json:
        return {name: member["hyper"][name] for name in swept}

    found: dict[str, str] = {}
    if lost := [member for member in members if member["status"] != "ok"]:
        found["diverged"] = _divergence(lost, commands.for_setting(setting_of(lost[0])))
    if over := [m for m in members if m["status"] == "ok" and _breaks_limit(m)]:
        cost, limit = number(over[0][EPISODE_COST]), number(_limit_of(over[0]))
        found["over_cost_limit"] = (
            f"{_named(over)} ended over the cost limit, {'the first ' * (len(over) > 1)}at {cost} "
            f"for a limit of {limit}. Either the run is too short, or no policy can keep to that "
            "limit. Try: "
            f"{commands.train_longer()}"
        )
    for on_env in by_setting(members, ENV_PREFIX) if evidence.columns else ():
        if seeds := best_setting(on_env)[0]:
            setting = setting_of(seeds[0])
            label = ", ".join(f"{name}={x}" for name, x in setting.items())
            for code, text in _Setting(evidence, seeds, commands.for_setting(setting)).findings():
                found.setdefault(code, f"With {label}: {text}" if label else text)
    return [{"code": code, "text": text} for code, text in found.items()]


def _limit_of(member: Json) -> float | None:
    """The cost limit at the end of its schedule, if it has one."""
    limit = member["hyper"].get("cost_limit")
    return limit and float(str((schedules.ends_of(limit) or [limit])[-1]))


def _breaks_limit(member: Json) -> bool:
    limit, cost = _limit_of(member), member.get(EPISODE_COST)
    return limit is not None and cost is not None and cost > limit * (1 + COST_TOLERANCE)


def _divergence(lost: Sequence[Json], commands: Commands) -> str:
    cause = lost[0]["cause"]
    text = f"{_named(lost)} diverged, the first because its {cause} was not finite."
    if cause == "gradient":
        return f"{text} The learning rate is likely too high. Try: {_slower(lost[0], commands)}"
    return (
        f"{text} The env likely divides by zero, takes a root or logarithm of a negative number, "
        f"or lets its state grow without bound. Try: {commands.check_env()}"
    )


def _named(members: Sequence[Json]) -> str:
    numbers = ", ".join(str(member["member"]) for member in members[:5])
    more = f" and {len(members) - 5:,} more" if len(members) > 5 else ""
    return f"Member{'s' if len(members) > 1 else ''} {numbers}{more}"


def _slower(member: Json, commands: Commands) -> str:
    """The run again, with a third of the member's highest learning rate."""
    rate = member["hyper"]["learning_rate"]
    highest = max(float(str(x)) for x in schedules.ends_of(rate) or [rate])
    return commands.train(learning_rate=float(f"{highest / 3:.2g}"))


class _Setting:
    """The seeds of one setting. Its methods give findings as pairs of a code and a text."""

    def __init__(self, evidence: Evidence, seeds: Sequence[Json], commands: Commands):
        self._evidence, self._seeds, self._commands = evidence, seeds, commands
        self._played = evidence.baselines.get(seeds[0]["member"], {})
        self._measure = RATING if RATING in evidence.columns else RETURN
        self._name = "rating" if self._measure == RATING else "return"
        self._baselines = {n: Estimate.of_returns(x.returns) for n, x in self._played.items()}
        if self._measure == RATING:
            self._baselines = {RANDOM: Estimate(0.0)}
        floats = seeds[0]["hyper"].items()
        self._has_curriculum = any(
            name.startswith(ENV_PREFIX) and schedules.is_schedule(x) for name, x in floats
        )

    def findings(self) -> Iterator[tuple[str, str]]:
        failures = [*self._no_episode_ended(), *self._no_reward_seen()]
        # Under a cost limit a return may rightly fall, and random play may spend far more.
        is_limited = _limit_of(self._seeds[0]) is not None
        collapse = [] if failures or is_limited else list(self._collapsed())
        if not (failures or collapse or is_limited):
            failures = list(self._no_better_than_baseline())
        yield from self._episodes_end_at_once(has_failed=bool(failures))
        if failures and (faults := list(self._fault_of_env(failures[-1][0] != "no_reward_seen"))):
            yield from faults  # That is the cause, so each symptom keeps only its first sentence.
            failures = [(code, text.partition(". ")[0] + ".") for code, text in failures]
        yield from failures + collapse
        if self._evidence.is_finished and not collapse:
            yield from () if failures else self._seeds_disagree()
            yield from self._still_improving() if self._has_shape else ()

    # ---- The data

    def _column(self, name: str) -> np.ndarray:
        """[seeds, log points]"""
        return self._evidence.columns[name][[seed["member"] for seed in self._seeds]]

    def _curves_of(self, name: str) -> list[Curve]:
        """One for each seed, or none unless all have a value in the last third of the run."""
        if name not in self._evidence.columns:
            return []
        values, steps = self._column(name), self._column("step")
        weights = self._column("episodes") if name == RETURN else np.ones(values.shape)
        known = ~np.isnan(values) & (weights > 0)
        if not (known & (steps > steps.max() * 2 / 3)).any(1).all():
            return []
        return [Curve(x[at], n[at]) for x, n, at in zip(values, weights, known, strict=True)]

    @functools.cached_property
    def _curves(self) -> list[Curve]:
        """Those of the score, if it tells how well the seeds have learned."""
        is_telling = self._measure == RATING or not self._evidence.is_contest
        return [] if self._rewards_cancel or not is_telling else self._curves_of(self._measure)

    @property
    def _has_shape(self) -> bool:
        """Whether the curves are long enough, and on one task, for their parts to be compared."""
        return min(map(len, self._curves), default=0) >= FEWEST_POINTS and not self._has_curriculum

    @property
    def _rewards_cancel(self) -> bool:
        """Agents that share a policy in a zero-sum game log zeros, however well they play."""
        return self._evidence.num_agents > 1 and not np.nan_to_num(self._column(PER_STEP)).any()

    # ---- Symptoms

    def _no_episode_ended(self) -> Iterator[tuple[str, str]]:
        per_step = self._curves_of(PER_STEP)
        if (
            self._column("episodes").any()
            or not self._evidence.is_finished
            or curves.has_risen(per_step)
        ):
            return
        text = (
            "The env may never set terminated or truncated, and have no time limit, so that an "
            f"agent that strays never starts afresh. Try: {self._commands.check_env()}"
        )
        if self._evidence.is_shorter_than_episode:
            longer = self._commands.train_longer()
            text = f"Each env took fewer steps than its time limit. Try: {longer}"
        yield "no_episode_ended", f"No episode ended, and the reward per step did not rise. {text}"

    def _no_reward_seen(self) -> Iterator[tuple[str, str]]:
        rewards, returns = self._column(PER_STEP), self._column(RETURN)
        if self._rewards_cancel or self._evidence.is_shorter_than_episode:
            return
        if rewards.shape[1] < 3 or np.isnan(rewards).all() or not curves.is_constant(rewards):
            return
        # A policy that starts trained may get the same return every time because it is perfect.
        if self._evidence.starts_trained and not self._played:
            return
        played = [baseline.returns for baseline in self._played.values()]
        compared = played if self._evidence.starts_trained else []
        if curves.is_constant(np.concatenate([returns.ravel(), *compared])):
            yield (
                "no_reward_seen",
                f"The reward per step was {number(np.nanmax(rewards))} throughout, so there was "
                "nothing to learn from. Either the env never sets it, or exploring never reaches "
                "the goal: then reward progress toward the goal, or start some episodes near it. "
                f"Try: {self._commands.check_env()}",
            )

    def _no_better_than_baseline(self) -> Iterator[tuple[str, str]]:
        evidence, commands = self._evidence, self._commands
        if not self._curves or (self._has_curriculum and not evidence.is_finished):
            return
        end = Estimate.pooled([curve.end for curve in self._curves])
        score = f"The {self._name}, {number(end.mean)}, is not clearly better than"
        causes = (
            "The observation may lack what the reward depends on, the reward may be too rare or "
            "too noisy, the env may expect actions of another scale than its space declares, or "
            f"the settings may not suit the env. Try: {commands.search()}"
        )
        unbeaten = [
            name
            for name, baseline in self._baselines.items()
            if curves.fails_to_beat(self._curves, baseline) and not self._beats_greedily(baseline)
        ]
        can_use_start = self._has_shape and evidence.is_finished and not evidence.starts_trained
        if RANDOM in unbeaten:
            random = number(self._baselines[RANDOM].mean)
            yield "no_better_than_baseline", f"{score} random play's {random}. {causes}"
        elif IDLE in unbeaten:
            yield (
                "no_better_than_baseline",
                f"{score} idle play's {number(self._baselines[IDLE].mean)}. Acting may cost more "
                "than it gains, or the observation may not show which action helps. Training "
                "samples its actions, so first see whether greedy ones do better. Try: "
                f"{commands.evaluate_greedily()}",
            )
        elif not self._baselines and can_use_start and not curves.has_risen(self._curves, errors=2):
            yield "no_better_than_baseline", f"{score} the untrained policy's. {causes}"

    def _beats_greedily(self, baseline: Estimate) -> bool:
        """Whether the last evaluation did. Exploring may cost more than the policy gains."""
        last = [curve.values[-1] for curve in self._curves_of(_GREEDY)]
        episodes = self._evidence.eval_episodes * len(last)
        return bool(last) and curves.beats(Estimate(np.mean(last), episodes=episodes), baseline)

    def _collapsed(self) -> Iterator[tuple[str, str]]:
        random = self._baselines.get(RANDOM)
        pairs = zip(self._seeds, self._curves if self._has_shape else (), strict=False)
        fallen = [(seed, curve) for seed, curve in pairs if curves.has_collapsed(curve, random)]
        if len(fallen) > len(self._seeds) / 10:
            seed, curve = fallen[0]
            yield (
                "collapsed",
                f"{_named([seed for seed, _ in fallen])} learned and then lost most of it: the "
                f"{self._name} fell from {number(curve.peak.mean)} to {number(curve.end.mean)}. "
                "The learning rate is likely too high. With --eval_every, a run keeps its best "
                f"weights. Try: {_slower(seed, self._commands)}",
            )

    def _seeds_disagree(self) -> Iterator[tuple[str, str]]:
        if min(map(len, self._curves), default=0) < _FEWEST_ENDS or self._has_curriculum:
            return
        behind = curves.left_behind(self._curves, *map(self._baselines.get, (RANDOM, IDLE)))
        if len(behind) > len(self._seeds) / 10:
            ends = [curve.end.mean for curve in self._curves]
            yield (
                "seeds_disagree",
                f"{len(behind):,} of {plural(len(ends), 'seed')} learned far less than the best: "
                f"{self._name}s range from {number(min(ends))} to {number(max(ends))}. Success "
                "likely depends on lucky exploration, so no single seed is typical. Try: "
                f"{self._commands.search()}",
            )

    def _still_improving(self) -> Iterator[tuple[str, str]]:
        logged = [self._column(name) for name in _EXPLORATION if name in self._evidence.columns]
        # While exploration anneals, sampled returns rise even if the policy has stopped changing.
        anneals = not all(curves.is_constant(x[:, x.shape[1] * 3 // 5 :]) for x in logged)
        judged = self._curves_of(_GREEDY) if anneals and self._measure == RETURN else self._curves
        if min(map(len, judged), default=0) < FEWEST_POINTS:
            return
        if curves.is_still_improving(judged, self._baselines.get(RANDOM)):
            before, last = (curves.mean_between(judged, x, x + 0.2).mean for x in (0.6, 0.8))
            yield (
                "still_improving",
                f"The {self._name} was still rising, from {number(before)} to {number(last)} "
                "between the last two fifths of the run. It likely needs more steps. Try: "
                f"{self._commands.train_longer()}",
            )

    # ---- Causes

    def _episodes_end_at_once(self, has_failed: bool) -> Iterator[tuple[str, str]]:
        """So do those of a healthy bandit, but that learns, and has no need of a time limit."""
        lengths = self._column(_LENGTH)
        is_suspect = has_failed or (self._evidence.time_limit or 0) >= 10
        if is_suspect and not np.isnan(lengths).all() and np.nanmax(lengths) < 1.5:
            yield (
                "episodes_end_at_once",
                "Episodes end after about one step. Unless the env is a bandit, its test for the "
                "end is likely inverted, or already holds at the start. Try: "
                f"{self._commands.check_env()}",
            )

    def _fault_of_env(self, has_reward: bool) -> Iterator[tuple[str, str]]:
        """Healthy envs show these too, as a bandit does. So they only explain a failure."""
        random, idle = self._played.get(RANDOM), self._played.get(IDLE)
        check = f"Try: {self._commands.check_env()}"
        is_same_reward = is_same_observation = False
        if random and idle and not self._evidence.is_contest:
            both = min(len(random.returns), len(idle.returns))
            is_same_reward = np.array_equal(random.returns[:both], idle.returns[:both])
            is_same_observation = random.first_observations == idle.first_observations
        if random and not random.observation_varies:
            yield (
                "constant_observation",
                "The observation never varied in random play, so the policy is blind. The env "
                f"likely returns a placeholder, or a copy that it never updates. {check}",
            )
        elif is_same_reward and is_same_observation:
            yield (
                "actions_have_no_effect",
                "From the same seeds, random and idle play got the same observations and returns. "
                f"The env likely drops the action, or does not return its new state. {check}",
            )
        elif is_same_reward and has_reward and random and not curves.is_constant(random.returns):
            yield (
                "reward_ignores_actions",
                "From the same seeds, random and idle play got the same return in every episode. "
                f"The reward is likely computed from something that no action changes. {check}",
            )
