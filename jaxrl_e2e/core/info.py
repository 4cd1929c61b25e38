"""Entries of an env's `info` that a run reads. No JAX: env workers import this."""

from collections.abc import Collection

from jaxrl_e2e.system.errors import UsageError, refuse_unknown

COST = "cost"  # Unlike other entries it adds up, as a reward does.
MISSING_COST = (
    f'Every step must give a finite number as info["{COST}"], with 0 where nothing is spent.'
)


def refuse_missing(keys: Collection[str], known: Collection[str]) -> None:
    if COST in keys and COST not in known:
        raise UsageError(f"The env reports no cost. {MISSING_COST}")
    refuse_unknown("info key", keys, known)
