"""`evaluate`: whole episodes with a run's policies, on an env that may differ from its own."""

import contextlib
import dataclasses
import functools
import itertools
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tqdm

from jaxrl_e2e.agents.base import MOST_SIMULATIONS
from jaxrl_e2e.backend import devices
from jaxrl_e2e.config import sources
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.config.stored import FORMAT
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json, setting
from jaxrl_e2e.core.trees import index_tree
from jaxrl_e2e.envs import adapters
from jaxrl_e2e.envs import registry as envs
from jaxrl_e2e.envs.wrappers import StandardEnv
from jaxrl_e2e.evaluation import episodes, matches, statistics, trained, video
from jaxrl_e2e.evaluation.played_env import env_of, open_env
from jaxrl_e2e.program.state import Lineup
from jaxrl_e2e.program.team import Team
from jaxrl_e2e.storage import directory, file_names, files, weights
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import RunError, UsageError
from jaxrl_e2e.system.formatting import number, table
from jaxrl_e2e.system.streams import warn

_flag = functools.partial(setting, group="Evaluation")
# The flags of a training run that an evaluation also takes, beside the run and the env.
TRAINING_FLAGS = ["env_kwargs", "env_params", "seed", "platform", "device_ids", "env_workers"]
TRAINING_FLAGS += ["env_timeout", "trust_code", "team", "env_python", "max_items"]
MOST_EPISODES = 10**7  # Of all members together.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    episodes: int = _flag(100, "Whole episodes per member.", low=1, high=MOST_EPISODES)
    greedy: bool = _flag(False, "Take the likeliest action in place of a sample.")
    simulations: int = _flag(
        0,
        "Choose each move by a tree search of this many steps of the on-device env.",
        low=0,
        high=MOST_SIMULATIONS,
    )
    checkpoint: str = _flag("last", "last, best or a step.")
    member: int | None = _flag(None, "Only this member. Default: all.", low=0)
    against: str | None = _flag(
        None,
        "In a game with two sides, the opponent: random, DIR or DIR@MEMBER. Default in a game of "
        "turns: random.",
    )
    max_episode_steps: int = _flag(100_000, "Where an episode is cut.", low=1, high=2**31 - 1)
    num_envs: int | None = _flag(
        None, "Envs at once, over all members. It changes only the speed.", low=1, high=2**20
    )
    out: str | None = _flag(
        None, "A JSON file for the results. Default: evaluation.json in the run.", path=True
    )
    video: str | None = _flag(
        None, "A .gif or .mp4 of one episode of the member, or of member 0.", path=True
    )
    video_steps: int = _flag(2000, "Where the video ends at the latest.", low=1, high=30_000)


def evaluate(options: Options, flags: Evaluation) -> Json:
    """Of `options`, only the run, the env, the seed and the hardware count."""
    if options.run_dir is None:
        raise UsageError("Name a run, as --run_dir=runs/earlier.")
    with devices.use(options, is_guest=True) as (device, *_):
        code = trained.Code(options.trust_code)
        run = trained.load(
            options.run_dir, flags.checkpoint, code, device.platform, options.team, needs_team=False
        )
        folder = run.stored.folder
        identity = os.stat(folder)
        out = directory.check_output("out", flags.out or folder / file_names.EVALUATION, (".json",))
        result = play(run, options, flags, device)
    if flags.out is None and not (folder.exists() and os.path.samestat(identity, os.stat(folder))):
        raise RunError(
            f"{run.stored.folder} has been moved or replaced, so nothing is written there."
        )
    out = out if flags.out else _make_room(out, is_aside=bool(flags.video))
    write(result, out)
    _show(result, out)
    return result


def _make_room(newest: Path, is_aside: bool) -> Path:
    """Where to write an evaluation in its run, so that no earlier one is lost.

    The newest has the plain name, unless it `is_aside`: a video is often of one episode.
    """
    if not newest.exists():
        return newest
    numbered = (newest.with_stem(f"{newest.stem}_{number}") for number in itertools.count(1))
    free = next(path for path in numbered if not path.exists())
    if is_aside:
        return free
    with files.output("out", free) as partial:
        shutil.copyfile(newest, partial)
    return newest


def write(result: Json, out: Path) -> None:
    with files.output("out", out) as partial:
        partial.write_bytes(files.line(settings.to_json(result)))


def play(run: trained.Trained, options: Options, flags: Evaluation, device: jax.Device) -> Json:
    """The contents of evaluation.json, with arrays."""
    video_path = flags.video and video.check(flags.video)
    chosen = np.arange(len(run.members.seed))
    if flags.member is not None:
        chosen = chosen[[weights.check_member(run.arrays, flags.member)]]
    if len(chosen) * flags.episodes > MOST_EPISODES:
        raise UsageError(f"That makes over {MOST_EPISODES:,} episodes. Lower --episodes.")
    if flags.simulations and run.stored.has_cost_limit:
        raise UsageError(
            "A tree search seeks reward alone, so it would break this run's --cost_limit. Leave "
            "out --simulations."
        )
    source, env_options = env_of(run, options)
    run = trained.with_code(run, device.platform) if flags.simulations else run
    rules = episodes.Rules(
        greedy=flags.greedy,
        max_steps=flags.max_episode_steps,
        width=1,
        simulations=flags.simulations,
        platform=device.platform,
    )
    against = flags.against or (matches.RANDOM if run.spaces.has_turns else None)
    lineup, opponents = index_tree(run.lineup, chosen), None
    if against not in (None, matches.RANDOM):
        opponents, opponent = _opponent(str(against), run, options, device, len(chosen))
        lineup = lineup._replace(opponent=opponent)
    if video_path:
        with contextlib.closing(open_env(run, source, env_options, renders=True)) as env:
            steps = min(flags.video_steps, flags.max_episode_steps)
            shorter = dataclasses.replace(rules, max_steps=steps)
            video.record(env, run, int(chosen[0]), shorter, options.seed, video_path)

    with contextlib.closing(open_env(run, source, env_options)) as env:
        is_stored = options.env is None and isinstance(source, str)
        now = sources.files_of({"env": source}, {}) if is_stored else {}
        if edited := sources.edited(run.stored.source_files, now):
            warn(f"The env has changed since the run last started, in {' and '.join(edited)}.")
        width = flags.num_envs or episodes.default_width(env, flags.simulations)
        width = env.envs_per_simulator if adapters.is_live(source) else width
        with tqdm.tqdm(
            total=len(chosen) * flags.episodes,
            unit="episode",
            leave=False,
            disable=None,
            file=sys.stderr,
        ) as bar:
            rules = dataclasses.replace(rules, width=width, on_progress=bar.update)
            if against:
                player = matches.MatchPlayer(env, run.all_teams, rules, opponents)
                results = player.match(lineup, flags.episodes, options.seed, device)
                played = results.episodes._replace(returns=results.own)
                extras = _of_match(env, results)
            else:
                played = episodes.Player(env, run.all_teams, rules).play(
                    lineup, flags.episodes, options.seed, device
                )
                extras = {"teams": _by_team(env, played.by_team.mean(1))} if run.team else {}
                extras |= _costs(played.costs) if env.counts_cost else {}
    result = {"format": FORMAT, "env": envs.full_name(source), "seed": options.seed}
    kwargs = {key: x for key, x in env_options.kwargs.items() if key not in env.replaced_kwargs}
    result |= redaction.redact({"env_kwargs": kwargs, "env_params": dict(env.given_params)})
    result |= {"checkpoint": flags.checkpoint, "episodes": played.returns.shape[1]}
    result |= {"greedy": flags.greedy, "max_episode_steps": flags.max_episode_steps}
    result |= {"against": against} if against else {}
    result |= {"simulations": flags.simulations} if flags.simulations else {}
    if cut := int(played.cut.sum()):
        limit = flags.max_episode_steps
        warn(f"{cut} episodes were cut at --max_episode_steps={limit}. Their returns so far count.")
    return result | _scores(run, chosen, played, extras)


def _opponent(
    source: str, run: trained.Trained, options: Options, device: jax.Device, count: int
) -> tuple[dict[str, Team], Lineup]:
    """The teams of the run that `--against` names, and `count` copies of its member."""
    folder, member = weights.split_member(source)
    code = trained.Code(options.trust_code)
    other = trained.load(folder, "last", code, device.platform, needs_team=False)
    ours, theirs = (
        ({team: x.as_json for team, x in side.teams.items()}, side.flags["action_repeat"])
        for side in (run.stored, other.stored)
    )
    if ours != theirs:
        raise UsageError(
            f"--against={source} was trained with other teams, spaces or wrappers, so the two "
            "cannot play in one env."
        )
    number = weights.check_member(other.arrays, member)
    return other.all_teams, index_tree(other.lineup, [number] * count)


def _costs(costs: np.ndarray) -> dict[str, list[Any]]:
    return {
        "mean_cost": list(costs.mean(1)),
        "cost_interval": list(map(statistics.mean_interval, costs)),
        "costs": list(costs),
    }


def _by_team(env: StandardEnv, returns: np.ndarray) -> list[Json]:
    return [dict(zip(env.teams, row, strict=True)) for row in returns.tolist()]


def _of_match(env: StandardEnv, results: matches.Results) -> dict[str, list[Json]]:
    """More entries for each member. With teams, the mean return of each side as each team."""
    extras = {name: x.tolist() for name, x in results.counts.items()}
    if env.named_teams:
        members = len(results.own)
        extras["teams"] = _by_team(env, results.own.reshape(members, -1, 2).mean(1))
        extras["opponent_teams"] = _by_team(
            env, results.opponent.reshape(members, -1, 2).mean(1)[:, ::-1]
        )
    return extras


def _scores(
    run: trained.Trained,
    chosen: np.ndarray,
    played: episodes.Episodes,
    extras: dict[str, list[Json]],
) -> Json:
    members = [
        {
            "member": member,
            "status": "diverged" if run.arrays["diverged"][member] else "ok",
            "step": int(run.arrays["step"][member]),
            "mean": returns.mean(),
            "interval": statistics.mean_interval(returns),
            "returns": returns,
            "lengths": lengths,
            "cut": np.flatnonzero(cut),
        }
        | {name: values[i] for name, values in extras.items()}
        for i, (member, returns, lengths, cut, *_) in enumerate(
            zip(chosen.tolist(), *played, strict=True)
        )
    ]
    middle, *bounds = statistics.iqm_band([played.returns.mean(1, keepdims=True)])[:, 0]
    return {"iqm": middle, "interval": bounds, "members": members}


def _span(bounds: list[float]) -> str:
    return " to ".join(map(number, bounds)) if np.isfinite(bounds).all() else "-"


def _further_cells(member: Json) -> dict[str, object]:
    cells: Json = {name: member[name] for name in ("wins", "draws", "losses") if name in member}
    if "costs" in member:
        cells["mean cost"] = number(member["mean_cost"])
        cells["its 95% interval"] = _span(member["cost_interval"])
    for key, prefix in {"teams": "as", "opponent_teams": "opponent as"}.items():
        cells |= {f"{prefix} {team}": number(x) for team, x in member.get(key, {}).items()}
    return cells


def _show(result: Json, out: Path) -> None:
    members, mode = result["members"], "greedy" if result["greedy"] else "sampled"
    against = f", against {result['against']} in both seats" if "against" in result else ""
    search = f", with {result['simulations']} simulations a move" if "simulations" in result else ""
    further = list(map(_further_cells, members))
    print(f"{result['episodes']} {mode} episodes per member on {result['env']}{search}{against}\n")
    rows = [
        [
            f"{m['member']}{'' if m['status'] == 'ok' else ' (diverged)'}",
            f"{m['step']:,}",
            number(m["mean"]),
        ]
        + [_span(m["interval"]), *cells.values(), number(m["lengths"].mean()), len(m["cut"])]
        for m, cells in zip(members, further, strict=True)
    ]
    header = ["member", "step", "mean return", "95% interval", *further[0], "length", "cut"]
    print(table([header, *rows[:32]]))
    if len(rows) > 32:
        print(f"... and {len(rows) - 32} more")
    if len(rows) > 1:
        interval = _span(result["interval"])
        interval = "too few for an interval" if interval == "-" else f"95% interval {interval}"
        print(f"\nIQM of {len(rows)} members: {number(result['iqm'])} ({interval})")
    if not np.isfinite(result["iqm"]):
        warn("The env gave a reward that is not finite, so some returns are null.")
    print(f"The results are in {out}")
