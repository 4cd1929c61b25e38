"""The whole program: `jit` around `shard_map` around a loop of updates."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_e2e.program.linalg import in_small_batches
from jaxrl_e2e.program.state import PARTITION, State
from jaxrl_e2e.program.update import Update
from jaxrl_e2e.types import Array, Tree

_ALL, _MEMBER = PartitionSpec(), PartitionSpec("member")


class ShardedProgram:
    """`init` makes a state, and `chunk` advances it by any number of updates."""

    def __init__(self, update: Update, mesh: Mesh):
        self.update, self.mesh = update, mesh
        self.shardings = self._place(PARTITION)
        self.init = self.spread(update.init, (_MEMBER, _MEMBER, _MEMBER, _ALL))
        self.chunk = self.spread(self._chunk, (PARTITION, _ALL, _ALL, _ALL, _ALL), donate=True)

    def _place(self, specs: Tree) -> Tree:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    def spread(self, f: Callable[..., State], specs: Tree, donate: bool = False) -> Any:
        # check_vma would reject envs and callbacks, and sum gradients a second time.
        mapped = jax.shard_map(
            in_small_batches(f),
            mesh=self.mesh,
            in_specs=specs,
            out_specs=PARTITION,
            check_vma=False,
        )
        return jax.jit(
            mapped,
            in_shardings=self._place(specs),
            out_shardings=self.shardings,
            donate_argnums=(0,) if donate else (),
            compiler_options=self.update.tactics.compiler_options,
        )

    def _chunk(
        self, state: State, start: Array, stop: Array, schedule: Array, clear: Array
    ) -> State:
        """Updates `start` to `stop`. `clear` first empties the sums, which have been logged."""
        clock, state = self.update.clock, state.cleared(clear)
        return lax.fori_loop(start, stop, lambda i, s: self.update(s, clock(i, schedule)), state)
