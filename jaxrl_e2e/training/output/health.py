"""What the host reads of its members after each chunk, and the faults that it looks for there."""

from typing import NamedTuple

import numpy as np

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.program import faults
from jaxrl_e2e.program.state import CAUSES, State
from jaxrl_e2e.system.errors import RunError
from jaxrl_e2e.system.streams import warn

_EXPLANATIONS: dict[str | None, str] = {
    "observation": "an observation was not finite",
    "reward": "a reward was not finite",
    "gradient": "a gradient was not finite (try a lower --learning_rate, or the normalisers)",
}


class MemberStatus(NamedTuple):
    """The fields of `Member` with the same names, on the host. `sums` is [M, metrics, 2]."""

    sums: np.ndarray
    cause: np.ndarray
    diverged_at: np.ndarray

    @classmethod
    def of(cls, state: State) -> "MemberStatus":
        members = state.members
        sums, cause, diverged_at = cluster.fetch((members.sums, members.cause, members.diverged_at))
        with np.errstate(invalid="ignore"):
            return cls(sums.high.astype(np.float64) + sums.low, cause, diverged_at)


class HealthCheck:
    """Warns of each problem once. Divergence that `status` already shows is not reported."""

    def __init__(self, config: Config, metrics: list[str], status: MemberStatus):
        self._config, self._metrics = config, metrics
        self._diverged = status.cause > 0

    def find_fault(self, status: MemberStatus) -> RunError | None:
        """The error with which the run must end, if any."""
        config, is_leader = self._config, cluster.is_leader()
        for member in np.flatnonzero((status.cause > 0) & ~self._diverged) if is_leader else ():
            step = int(status.diverged_at[member]) * config.batch_size
            why = _EXPLANATIONS[CAUSES[status.cause[member]]]
            warn(
                f"Member {member} diverged at step {step:,}: {why}. It keeps its last good weights."
            )
        self._diverged = status.cause > 0
        if self._diverged.all():
            causes = " or ".join(sorted({_EXPLANATIONS[CAUSES[cause]] for cause in status.cause}))
            return RunError(f"Every member has diverged: {causes}.")
        for name, sums in zip(self._metrics, status.sums.swapaxes(0, 1), strict=True):
            if name in faults.FAULTS and sums[:, 0].any():
                return faults.error(name, config.env, config.flags["env"])
        return None

    def forget_divergence(self, status: MemberStatus) -> None:
        """After a hook has replaced members."""
        self._diverged = status.cause > 0
