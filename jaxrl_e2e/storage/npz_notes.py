"""What an exported .npz says of its weights, for `--init_from` and `breed`."""

from pathlib import Path

from jaxrl_e2e.config.config import METADATA
from jaxrl_e2e.config.options import OPERATIONAL
from jaxrl_e2e.core import revisions, schedules
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.types import ENV_PREFIX
from jaxrl_e2e.storage import directory, metric_log, scores, weights
from jaxrl_e2e.storage.array_names import nested

OF_ONE_RUN = {*OPERATIONAL, *METADATA, "seed", "num_seeds", "init_from", "frozen_teams"}


def of_member(folder: Path, config: Json, arrays: weights.Weights, member: int) -> Json:
    """Its flags, its score by the step of these weights, and its descent."""
    step = int(arrays["step"][member])
    rows = [row for row in metric_log.read_rows(folder) if row["step"] <= step]
    rated = [scores.RATING] if rows and scores.RATING in rows[0] else []
    results = scores.of_members(rows, len(arrays["step"]), step, [*rated, scores.RETURN])
    measure = scores.measure_of(results)
    return of_weights(config, arrays, member) | {
        "step": step,
        "measure": measure,
        "score": results[member][measure],
        "descent": config.get("descent", {"generation": 0, "parents": []}),
    }


def of_weights(config: Json, arrays: weights.Weights, member: int) -> Json:
    """The notes that say what a member's weights compute."""
    agent = config["agent"] if config.get("own_network") else config["base_agent"]
    return {
        "revision": revisions.CURRENT,
        "flags": directory.without_secrets(_flags_of(config, arrays, member)),
        "acts_as": agent,
        "divisors": weights.input_divisors(config),
        "source_files": config["source_files"],
    }


def _flags_of(config: Json, arrays: weights.Weights, member: int) -> Json:
    """Those that shape learning, with this member's own value of any that were swept or bred."""
    flags = {name: x for name, x in config.items() if name not in OF_ONE_RUN}
    flags["env_params"] = dict(flags.get("env_params") or {})
    floats = {name: metric_log.shortest(x[member]) for name, x in nested(arrays, "hyper").items()}
    for name, value in schedules.from_floats(floats).items():
        owner = flags["env_params"] if name.startswith(ENV_PREFIX) else flags
        owner[name.removeprefix(ENV_PREFIX)] = value if isinstance(value, float) else str(value)
    return flags
