"""Raising `--total_steps`: schedules go on from where they are."""

import dataclasses
import math

import numpy as np

from jaxrl_e2e.config.config import Config
from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.schedules import Timeline
from jaxrl_e2e.program.learning import optimizers

_SPENT = 0.1  # A learning rate below this share of its first value has decayed to nothing.
_WARM_UP = 0.2  # The share of the remaining updates over which such a rate rises again.


def _is_raised(config: Config) -> bool:
    return (
        config.stored is not None and config.options.total_steps > config.stored.options.total_steps
    )


def extended(config: Config, done: int) -> Config:
    """The config with the timeline of a run that goes on after this many updates."""
    steps = config.agent.schedule_steps
    if not done or not _is_raised(config) or (steps and steps >= config.options.total_steps):
        return config
    assert config.stored is not None
    before = config.timeline_for(config.stored.options.total_steps)
    progress, decay = map(float, before.as_arrays().at(np.float32(done)))
    last = max(config.num_updates, done + 1)
    end = max(before.end, done + 1) if steps else last
    timeline = Timeline(
        end=end,
        decay_end=last if _rate_left(config, 1.0) < _SPENT else end,
        start=done,
        progress=progress,
        decay=decay,
    )
    if _rate_left(config, decay) < _SPENT:
        timeline = timeline._replace(recovery=1 / math.ceil(_WARM_UP * (last - done)))
    return dataclasses.replace(config, extension=timeline)


def _rate_left(config: Config, decay: float) -> float:
    """The least share of its first value that any learning rate has at this point."""
    first = config.member_settings.hyper
    now = schedules.at(first, decay)
    shares = [
        (now[name][first[name] > 0] / first[name][first[name] > 0]).min(initial=1)
        for name in filter(schedules.is_rate, first)
    ]
    return float(optimizers.decay_factor(config.agent, decay) * min(shares))


def note(config: Config) -> str:
    """What start-up says if this command has raised `--total_steps`; else nothing."""
    if not _is_raised(config):
        return ""
    assert config.stored is not None
    text = f"--total_steps rises from {config.stored.options.total_steps:,} to "
    text += f"{config.options.total_steps:,}. Schedules go on from where they are."
    timeline = config.timeline
    if timeline.recovery:
        updates = round(1 / timeline.recovery)
        peak = _rate_left(config, (timeline.start + updates - 1) / timeline.decay_end)
        text += (
            f" The learning rate had decayed to {_rate_left(config, timeline.decay):.0%} of its "
            f"first value, so it warms up again to {peak:.0%} over "
            f"{updates * config.batch_size:,} steps."
        )
    return text
