"""Playing trained policies."""

import contextlib
import dataclasses
import os

from jaxrl_e2e.api.runs import Run
from jaxrl_e2e.backend import devices
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json, Setting
from jaxrl_e2e.evaluation import evaluate as evaluating
from jaxrl_e2e.evaluation import played_env, trained, transitions
from jaxrl_e2e.evaluation.policy import Policy
from jaxrl_e2e.storage import directory
from jaxrl_e2e.system.errors import UsageError, refuse_unknown

_MOST_STEPS = 10**8


def evaluate(
    run_or_policy: Run | Policy | str | os.PathLike[str],
    env: object = None,
    episodes: int = 100,
    **flags: object,
) -> Json:
    """Play whole episodes, and return what `jaxrl-e2e evaluate` would write to evaluation.json.

    Args:
        run_or_policy: A run or its folder, for all its members, or one policy.
        env: Another env with the same spaces, in any form that `train` takes. Default: the run's.
        episodes: How many each member plays.
        **flags: Other flags of `jaxrl-e2e evaluate`, such as `greedy`. Only `out` and `video`
            write files.

    Returns:
        A dict. `members` has each one's `mean`, `interval`, `returns` and `lengths`, and `iqm` is
        the interquartile mean of those means.
    """
    refuse_unknown(
        "argument", flags, [*evaluating.TRAINING_FLAGS, *settings.describe(evaluating.Evaluation)]
    )
    given = flags | {"env": env, "episodes": episodes}
    if isinstance(against := given.get("against"), os.PathLike):
        given["against"] = os.fspath(against)
    options, evaluation = settings.make(Options, given), settings.make(evaluating.Evaluation, given)
    out = evaluation.out and directory.check_output("out", evaluation.out, (".json",))
    with devices.use(options, is_guest=True) as (device, *_):
        if isinstance(run_or_policy, Policy):
            if chosen := flags.keys() & {"member", "checkpoint", "team"}:
                raise UsageError(f"A policy has its {chosen.pop()}. Choose it in load_policy.")
            run = run_or_policy._current()
            evaluation = dataclasses.replace(
                evaluation, member=run_or_policy._member, checkpoint=run_or_policy._run.checkpoint
            )
        else:
            code = trained.Code(options.trust_code, env=getattr(run_or_policy, "_env", None))
            run = trained.load(
                os.fspath(run_or_policy),
                evaluation.checkpoint,
                code,
                device.platform,
                options.team,
                needs_team=False,
            )
        result = settings.to_json(evaluating.play(run, options, evaluation, device))
    if out:
        evaluating.write(result, out)
    return result


def rollout(
    policy: Policy, env: object = None, steps: int = 1000, *, greedy: bool = True, **flags: object
) -> transitions.Rollout:
    """Consecutive steps of a policy in one env, across its episodes.

    Args:
        policy: From `Run.policy`, `load_policy` or `Program.policy`. If it is one team's, the
            arrays are that team's, and the others play with the same member's policies.
        env: In any form that `train` takes. Default: the one that it was trained on.
        steps: How many env steps to record, before any action repeat. Resets do not count.
        greedy: Whether to take the likeliest action in place of a sample.
        **flags: `seed`, `env_kwargs` and `env_params`, as for `evaluate`.

    Returns:
        The arrays `observation`, `action`, `reward`, `terminated`, `truncated`, `next_observation`
        and `action_mask`, by attribute or by key.
    """
    if not isinstance(policy, Policy):
        raise UsageError("rl.rollout takes a policy, such as run.policy().")
    refuse_unknown("argument", flags, evaluating.TRAINING_FLAGS)
    steps = Setting("steps", int, False, None, low=1, high=_MOST_STEPS).read(steps)
    options = settings.make(Options, {"env_workers": 0, **flags, "env": env})
    with devices.use(options, is_guest=True):
        run = policy._current()
        source, wrapped = played_env.env_of(run, options)
        raw = dataclasses.replace(wrapped, action_repeat=1, frame_stack=1)
        with contextlib.closing(played_env.open_env(run, source, raw)) as opened:
            return transitions.collect(run, policy._member, opened, steps, greedy, options.seed)
