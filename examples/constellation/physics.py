"""The constellation's dynamics, for NumPy or jax.numpy: pass either as `xp`.

Observers and ten targets circle in one plane at different rates. Each second, every observer
chooses a target. It earns the target's staleness, less with distance and shared with any others
who chose the same one. A target out of sight earns nothing. Watching a target freshens it.

An observer also hears from the others in its range. They are a set, so one policy runs any fleet.
"""

OBSERVERS = TARGETS = 10  # A larger fleet shares these observers' orbits.
DAY = 86_400
FEATURES = 3 * TARGETS
TURN = 6.283185307179586
SIGHT = 0.3  # The cosine of the widest angle at which a target can be seen.
RANGE = 0.0  # The same for hearing from another observer.


def cosines(xp, phases, time):
    """[observers, bodies] `phases` holds every body's first angle in turns, the targets' last."""
    observers = len(phases) - TARGETS
    orbit = xp.concatenate([xp.arange(observers) % OBSERVERS, OBSERVERS + xp.arange(TARGETS)])
    periods = 5400 + 360 * orbit  # Whole seconds, so float32 stays exact.
    angles = TURN * (phases + time % periods / periods)
    return xp.cos(angles[:observers, None] - angles)


def visibility(xp, phases, time):
    """[observers, targets], from 0 to 1."""
    return xp.maximum(cosines(xp, phases, time)[:, -TARGETS:] - SIGHT, 0) / (1 - SIGHT)


def advance(xp, phases, time, staleness, choices):
    """The next staleness of each target, and the reward of each observer."""
    chosen = choices[:, None] == xp.arange(TARGETS)
    watched = chosen * visibility(xp, phases, time)
    rewards = (watched * staleness / xp.maximum(chosen.sum(0), 1)).sum(1)
    return xp.minimum(staleness * (1 - 0.1 * watched.max(0)) + 0.05, 1), rewards


def observe(xp, phases, time, staleness):
    """Each observer's own FEATURES, and its set of the others: the targets that those can see."""
    seen = visibility(xp, phases, time)
    own = xp.concatenate([seen, xp.broadcast_to(staleness, seen.shape), seen * staleness], 1)
    observer = xp.arange(len(seen))[:, None]
    others = (observer + xp.arange(1, len(seen))) % len(seen)
    hears = cosines(xp, phases, time)[observer, others] > RANGE
    return {"own": own, "others": {"items": seen[others], "present": hears}}
