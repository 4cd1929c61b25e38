"""The scores of random play and of a human on Atari-57."""

import csv
import functools
import re
from pathlib import Path

SOURCE = (
    "Random and human scores are DeepMind's, as tabulated in DQN Zoo "
    "(github.com/google-deepmind/dqn_zoo, dqn_zoo/atari_data.py). They were measured with up to 30 "
    "no-ops at the start and at most 108,000 frames."
)


@functools.cache
def random_and_human(env: str) -> tuple[float, float] | None:
    match = re.fullmatch(
        r"(?:envpool/|gymnasium/(?:\w+:)?(?:ALE/)?)(\w+?)(NoFrameskip)?-v[45]", env
    )
    with open(Path(__file__).with_name("atari_scores.csv"), encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if match and row["game"] == match[1]]
    return (float(rows[0]["random"]), float(rows[0]["human"])) if rows else None
