"""The parts of a report that compare settings: scores, curves and diagnostics."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.evaluation import statistics
from jaxrl_e2e.program.metrics import EPISODE_COST
from jaxrl_e2e.report import atari, figures, runs
from jaxrl_e2e.report.figures import Curve
from jaxrl_e2e.report.page import Page
from jaxrl_e2e.report.runs import LoggedRun, SeedGroup
from jaxrl_e2e.storage.scores import RETURN, iqm
from jaxrl_e2e.training.verdict.headline import headline

MOST_SETTINGS = len(figures.COLOURS)  # Settings in one figure.
MOST_LINES = 16  # Seeds drawn one by one, at most.
_NOT_DIAGNOSTICS = ("member", "step", "episodes", "seconds")


def _bounded(values: np.ndarray, name: str = "IQM") -> dict[str, float]:
    return dict(zip((name, "95% low", "95% high"), map(float, values), strict=True))


def _band(groups: Sequence[SeedGroup], strata: Sequence[np.ndarray]) -> np.ndarray:
    return statistics.iqm_band(strata, bounds=all(group.independent for group in groups))


def _scored(group: SeedGroup) -> np.ndarray:
    return group.scores[np.isfinite(group.scores)]


def best_first(groups: Sequence[SeedGroup]) -> list[SeedGroup]:
    return sorted(groups, key=lambda g: -iqm(_scored(g)) if len(_scored(g)) else np.inf)


def colours_of(groups: Sequence[SeedGroup], known: Mapping[str, str]) -> dict[str, str]:
    """A setting keeps its colour from env to env, where that leaves enough for the others."""
    kept = {g.label: known[g.label] for g in groups if g.label in known}
    free = iter(colour for colour in figures.COLOURS if colour not in kept.values())
    return {g.label: kept.get(g.label) or next(free) for g in groups}


def one_env(page: Page, env: str, groups: Sequence[SeedGroup], known: Mapping[str, str]) -> None:
    groups, measure = best_first(groups), groups[0].measure
    drawn = groups[:MOST_SETTINGS]
    colours = colours_of(drawn, known)
    page.heading(groups[0].env_name)
    if len(groups) > MOST_SETTINGS:
        page.text(
            f"Figures show the best {MOST_SETTINGS} of {len(groups)} settings. The table has all."
        )
    page.legend(colours)
    lines = [_curve(page, group, measure, colours[group.label], banded=True) for group in drawn]
    timed = [
        line._replace(x=g.curves("seconds").mean(0)) for line, g in zip(lines, drawn, strict=True)
    ]
    costly = [group for group in drawn if EPISODE_COST in group.seeds[0].run.columns]
    costs = [_curve(page, g, EPISODE_COST, colours[g.label], banded=True) for g in costly]
    page.figures(
        [
            figures.curves(lines, "steps", measure),
            *([figures.curves(costs, "steps", EPISODE_COST)] if costs else []),
            figures.curves(timed, "seconds of training", measure),
        ]
    )
    page.table("scores", [score_row(group) for group in groups], env=env)
    if measure == RETURN and atari.random_and_human(env):
        page.text(f"Human-normalised: 0 is random play and 1 a human. {atari.SOURCE}")
    _chances(page, {group.label: [group] for group in drawn}, env)

    names = dict.fromkeys(n for g in drawn for seed in g.seeds[:1] for n in seed.run.columns)
    page.heading("Diagnostics", 3)
    page.legend(colours)
    small = []
    for name in names:
        if name not in (*_NOT_DIAGNOSTICS, measure, EPISODE_COST) and not name.endswith(
            ("_seconds", "frames_per_second")
        ):
            lines = [_curve(page, group, name, colours[group.label]) for group in drawn]
            small.append(figures.curves(lines, "steps", name, height=220))
    page.figures(small, least_width=270)


def curve_of(group: SeedGroup, column: str, colour: str, banded: bool = False) -> Curve:
    """With `banded`, it has an interval, or where there are too few seeds for that, the seeds."""
    values = group.curves(column)
    # A diverged member still has returns, but no more diagnostics.
    present = values[np.isfinite(values).any(1) if banded else np.isfinite(values[:, -1])]
    values = present if len(present) else values
    band = statistics.iqm_band([values], bounds=banded and group.independent)
    if not banded or np.isfinite(band[1]).any() or len(values) == 1:
        return Curve(group.label, colour, group.steps, band)
    return Curve(group.label, colour, group.steps, band, group.curves(column)[:MOST_LINES])


def _curve(page: Page, group: SeedGroup, column: str, colour: str, banded: bool = False) -> Curve:
    """`curve_of`, recorded for the CSV."""
    curve, steps = curve_of(group, column, colour, banded), group.steps.tolist()
    context = {"env": group.env, "setting": group.label, "metric": column}
    points = zip(steps, group.curves("seconds").mean(0).tolist(), curve.band.T, strict=True)
    page.record(
        "curve", ({"step": s, "seconds": t, **_bounded(b)} for s, t, b in points), **context
    )
    for seed, line in zip(group.seeds, () if curve.seeds is None else curve.seeds, strict=False):
        rows = ({"step": s, "value": x} for s, x in zip(steps, line.tolist(), strict=True))
        page.record("seed curve", rows, **context, seed=seed.member["seed"])
    return curve


def score_row(group: SeedGroup) -> Json:
    scores = _scored(group)
    band = _band([group], [scores[:, None]])[:, 0] if len(scores) else np.full(3, np.nan)
    row = {"setting": group.label, "metric": group.measure, **_bounded(band)}
    if group.measure == RETURN and (scale := atari.random_and_human(group.env)):
        row["human-normalised"] = float((band[0] - scale[0]) / (scale[1] - scale[0]))
    costs = group.late(EPISODE_COST)
    if np.isfinite(costs).any():
        row["cost"] = iqm(costs[np.isfinite(costs)])
    return row | {
        "worst": float(min(scores, default=np.nan)),
        "best": float(max(scores, default=np.nan)),
        "seeds": len(group.seeds),
        "diverged": sum(seed.member["status"] != "ok" for seed in group.seeds) or None,
        "without a score": len(group.seeds) - len(scores) or None,
        "step": int(group.steps[-1]),
    }


def _chances(page: Page, settings: Mapping[str, Sequence[SeedGroup]], env: str) -> None:
    """`settings` go from the best down. Each has one group per env."""
    scores = {
        label: [_scored(group) for group in groups]
        for label, groups in settings.items()
        if all(len(_scored(group)) > 1 and group.independent for group in groups)
    }
    rows = [
        {"setting": a, "against": b}
        | _bounded(statistics.chance_of_beating(scores[a], scores[b]), "probability")
        for a, b in itertools.combinations(scores, 2)
    ]
    if rows:
        page.heading("How often one setting beats another", 3)
        page.table("probability", rows, env=env)


def across_envs(page: Page, groups: Sequence[SeedGroup]) -> dict[str, str]:
    """The settings that ran on every env, with each env's scores on one scale."""
    envs = runs.by_env(groups)
    settings: dict[str, list[SeedGroup]] = {}
    for group in (group for alike in envs.values() for group in alike if len(_scored(group))):
        settings.setdefault(group.label, []).append(group)
    partial = [label for label, alike in settings.items() if len(alike) < len(envs)]
    settings = {label: alike for label, alike in settings.items() if label not in partial}
    if len(envs) < 2 or not settings:
        return {}
    page.heading(f"Across {len(envs)} envs")
    human = all(atari.random_and_human(g.env) and g.measure == RETURN for g in groups)
    scales = {
        env: atari.random_and_human(env) if human else _extent(alike) for env, alike in envs.items()
    }
    name = "human-normalised score" if human else "normalised score"
    page.text(
        f"0 is random play and 1 a human. {atari.SOURCE}"
        if human
        else "On each env, 0 is the lowest and 1 the highest value that any seed here reached."
    )
    if partial:
        page.text(
            f"Left out, as they did not run on every env: {'; '.join(partial)}.", warning=True
        )

    def scaled(group: SeedGroup, values: np.ndarray) -> np.ndarray:
        low, high = scales[group.env] or (0, 1)
        return (values - low) / (high - low or 1)

    finals = {
        label: _band(alike, [scaled(g, _scored(g))[:, None] for g in alike])[:, 0]
        for label, alike in settings.items()
    }
    order = sorted(settings, key=lambda label: -finals[label][0])
    colours = dict(zip(order, figures.COLOURS, strict=False))
    shares, lines = np.arange(1, 51) / 50, []
    for label, colour in colours.items():
        curves = [scaled(g, g.curves(g.measure, shares * g.steps[-1])) for g in settings[label]]
        band = _band(settings[label], [x[np.isfinite(x).any(1)] for x in curves])
        lines.append(Curve(label, colour, 100 * shares, band))
        points = (
            {"percent": 100 * x, **_bounded(b)}
            for x, b in zip(shares.tolist(), band.T, strict=True)
        )
        page.record("curve", points, env="all", setting=label, metric=name)
    page.legend(colours)
    page.figures([figures.curves(lines, "% of each run's steps", name)], least_width=900)
    rows = [{"setting": label, "metric": name, **_bounded(finals[label])} for label in order]
    page.table("scores", rows, env="all")
    _chances(page, {label: settings[label] for label in colours}, "all")
    return colours


def _extent(groups: Sequence[SeedGroup]) -> tuple[float, float]:
    values = np.concatenate([[*g.curves(g.measure).ravel(), *g.scores] for g in groups])
    return float(np.nanmin(values)), float(np.nanmax(values))


def verdicts(page: Page, names: Mapping[LoggedRun, str]) -> None:
    """Of the runs that have one."""
    judged = {run: name for run, name in names.items() if "diagnosis" in run.summary}
    if judged:
        page.heading("Verdicts")
    for run, name in judged.items():
        page.text(f"{name}: {headline(run.summary)}.")
        page.record("baselines", [run.summary["baselines"]], run=name)
        page.record("diagnosis", run.summary["diagnosis"], run=name)
        for finding in run.summary["diagnosis"]:
            page.text(finding["text"], warning=True)


def settings(page: Page, groups: Sequence[SeedGroup]) -> None:
    page.heading("Settings")
    names = runs.differing(groups)
    if names:
        page.text("The flags that differ.")
        page.table(
            "settings", [{"env": g.env} | {n: g.flags.get(n) for n in names} for g in groups]
        )
    same = {name: text for name, text in groups[0].flags.items() if name not in names and text}
    page.text("The same in all: " + ", ".join(f"{name}={text}" for name, text in same.items()))
    page.record("common flags", ({"flag": name, "value": text} for name, text in same.items()))


def members(page: Page, groups: Sequence[SeedGroup], names: Mapping[LoggedRun, str]) -> None:
    page.heading("Members")
    rows = [
        {"run": names[seed.run], "member": seed.number, "seed": seed.member["seed"]}
        | {
            "env": group.env,
            "setting": group.label,
            "status": seed.member["status"],
            "score": score,
        }
        | {"diverged at": seed.member.get("diverged_step"), "cause": seed.member.get("cause")}
        for group in groups
        for seed, score in zip(group.seeds, group.scores.tolist(), strict=True)
    ]
    page.table("members", sorted(rows, key=lambda row: row["status"] == "ok"))
