"""The constellation's dynamics, for NumPy or jax.numpy: pass either as `xp`.

Ten observers and ten targets circle in one plane at different rates. Each second, every observer
chooses a target. It earns the target's staleness, less with distance and shared with any others
who chose the same one. A target out of sight earns nothing. Watching a target freshens it.
"""

OBSERVERS = TARGETS = 10
DAY = 86_400
FEATURES = 3 * TARGETS
TURN = 6.283185307179586
SIGHT = 0.3  # The cosine of the widest angle at which a target can be seen.


def visibility(xp, phases, time):
    """[observers, targets], from 0 to 1. `phases` holds every body's first angle, in turns."""
    periods = 5400 + 360 * xp.arange(OBSERVERS + TARGETS)  # Whole seconds, so float32 stays exact.
    angles = TURN * (phases + time % periods / periods)
    cosine = xp.cos(angles[:OBSERVERS, None] - angles[None, OBSERVERS:])
    return xp.maximum(cosine - SIGHT, 0) / (1 - SIGHT)


def advance(xp, phases, time, staleness, choices):
    """The next staleness of each target, and the reward of each observer."""
    chosen = choices[:, None] == xp.arange(TARGETS)
    watched = chosen * visibility(xp, phases, time)
    rewards = (watched * staleness / xp.maximum(chosen.sum(0), 1)).sum(1)
    return xp.minimum(staleness * (1 - 0.1 * watched.max(0)) + 0.05, 1), rewards


def observe(xp, phases, time, staleness):
    """[observers, FEATURES]"""
    seen = visibility(xp, phases, time)
    return xp.concatenate([seen, xp.broadcast_to(staleness, seen.shape), seen * staleness], 1)
