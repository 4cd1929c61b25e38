"""A trained policy, on raw observations."""

import functools
import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxrl_e2e.backend import devices
from jaxrl_e2e.core import masks, sets, spaces
from jaxrl_e2e.core.types import ActionMask, Array, EnvAction, Memory, Observation, Params
from jaxrl_e2e.evaluation import export, trained
from jaxrl_e2e.evaluation.acting import Acting, PolicyInput
from jaxrl_e2e.storage.array_names import named
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.streams import warn


class Policy:
    """One member's network and normaliser. Get one from `load_policy` or `Run.policy`.

    Each method takes one observation as the env gives it, or a batch of them. The parts that only
    the critic sees may be left out.
    """

    def __init__(self, run: trained.Trained, member: int, seed: int = 0):
        self._run, self._member, self._warned = run, member, set[str]()
        self._acting = acting = Acting.of(run, member)
        self._params, self._user_has_params = run.member(member).params, False
        self._placed = jax.device_put(self._params)
        self._placed_from = jax.tree.leaves(self._params)
        (self._device,) = jax.tree.leaves(self._placed)[0].devices()
        self._seeds = np.random.default_rng(seed)
        self._greedy = jax.jit(acting.step)
        self._sampled = jax.jit(
            lambda params, given, seed: acting.step(params, given, jax.random.key(seed))
        )
        self._value = jax.jit(
            lambda params, given: acting.model(params, acting.inputs(given)).value[0]
        )

    @property
    def params(self) -> Params:
        """The weights, as a pytree. Assign new ones to act with, export or train from."""
        if not self._user_has_params:  # Not before, since this starts JAX.
            self._params, self._user_has_params = jax.tree.map(jnp.asarray, self._params), True
        return self._params

    @params.setter
    def params(self, params: Params) -> None:
        self._params, self._user_has_params = self._checked(params), True

    def _checked(self, params: Params) -> Params:
        ours, theirs = (
            {name: np.shape(x) for name, x in named(tree, "params").items()}
            for tree in (self._placed, params)
        )
        if differing := [n for n in sorted({*ours, *theirs}) if ours.get(n) != theirs.get(n)]:
            name = differing[0]
            raise UsageError(
                f"The weights must keep their structure and shapes, but {name} is "
                f"{theirs.get(name, 'absent')} in place of {ours.get(name, 'absent')}."
            )
        return params

    def _current(self) -> trained.Trained:
        """Its run, with any weights that the user has changed."""
        if not self._user_has_params:
            return self._run
        return self._run.with_params(self._member, self._checked(self._params))

    def _on_device(self) -> Params:
        """The user may also have changed an entry of the dict."""
        leaves = jax.tree.leaves(self._params)
        if len(leaves) != len(self._placed_from) or any(
            map(operator.is_not, leaves, self._placed_from)
        ):
            on_host = jax.tree.map(np.float32, self._checked(self._params))
            self._placed, self._placed_from = jax.device_put(on_host, self._device), leaves
        return self._placed

    def apply(
        self,
        params: Params,
        obs: Observation,
        carry: ArrayLike | None = None,
        *,
        action_mask: ActionMask = None,
        agent_index: ArrayLike | None = None,
    ) -> EnvAction | tuple[EnvAction, Array]:
        """The greedy action, as a pure function for `jit`, `vmap` and `grad`.

        Args:
            params: Shaped as `policy.params`.
            obs: One observation, or a batch.
            carry: As for `step`. Zeros are the same as None.
            action_mask: If the env masks actions, and the observation does not hold the mask.
            agent_index: If the run had --agent_index.

        Returns:
            The actions. With memory, a stack of frames or repeated actions, also the next carry.
        """
        given, single = self._checked_input(obs, carry, False, action_mask, agent_index)
        action, carry = self._acting.step(params, given)
        action = spaces.as_traced_action(
            self._acting.model.head.space, action[0] if single else action
        )
        return action if carry is None else (action, carry)

    def logits(
        self,
        params: Params,
        obs: Observation,
        carry: ArrayLike | None = None,
        *,
        action_mask: ActionMask = None,
        agent_index: ArrayLike | None = None,
    ) -> Array:
        """The network's logits, as a pure function for a loss on discrete actions.

        Args:
            params: Shaped as `policy.params`.
            obs: One observation, or a batch.
            carry: As for `step`.
            action_mask: If the env masks actions, and the observation does not hold the mask.
            agent_index: If the run had --agent_index.
        """
        given, single = self._checked_input(obs, carry, False, action_mask, agent_index)
        logits = self._with_code.model(params, self._with_code.inputs(given)).logits[0]
        return logits[0] if single else logits

    @functools.cached_property
    def _with_code(self) -> Acting:
        with jax.ensure_compile_time_eval():
            run = trained.with_code(self._run, "cpu")
            return self._acting if run is self._run else Acting.of(run, self._member)

    def act(
        self,
        obs: Observation,
        greedy: bool = True,
        *,
        action_mask: ActionMask = None,
        agent_index: ArrayLike | None = None,
    ) -> EnvAction:
        """Actions that the env accepts, for a policy without memory.

        Args:
            obs: One observation, or a batch.
            greedy: Whether to take the likeliest action in place of a sample.
            action_mask: If the env masks actions, and the observation does not hold the mask.
            agent_index: If the run had --agent_index.
        """
        acting = self._acting
        if acting.model.memory_width or acting.frame_stack > 1:
            kept = "memory" if acting.model.memory_width else "a stack of frames"
            raise UsageError(
                f"This policy has {kept}, so use `action, carry = policy.step(obs, carry)`, with "
                "carry=None at the start of an episode."
            )
        if acting.action_repeat > 1:
            self._warn_once(
                f"This policy held each action for {acting.action_repeat} steps in training. Do "
                "the same with those of policy.act, or use policy.step, which does it for you."
            )
        return self.step(obs, None, greedy, action_mask=action_mask, agent_index=agent_index)[0]

    def step(
        self,
        obs: Observation,
        carry: ArrayLike | None = None,
        greedy: bool = True,
        *,
        first: ArrayLike = False,
        action_mask: ActionMask = None,
        agent_index: ArrayLike | None = None,
    ) -> tuple[EnvAction, Memory]:
        """Act with any policy, also one with memory. Call it at every step of the raw env.

        Args:
            obs: One observation, or a batch.
            carry: From the last call. None at the start of an episode.
            greedy: Whether to take the likeliest action in place of a sample.
            first: True for the rows of a batch whose episode starts here.
            action_mask: If the env masks actions, and the observation does not hold the mask.
            agent_index: If the run had --agent_index.

        Returns:
            The actions and the next carry.
        """
        with jax.default_device(self._device):
            given, single = self._checked_input(obs, carry, first, action_mask, agent_index)
            if greedy:
                action, carry = self._greedy(self._on_device(), given)
            else:
                seed = np.uint32(self._seeds.integers(2**32))
                action, carry = self._sampled(self._on_device(), given, seed)
        action = spaces.as_host_action(self._acting.model.head.space, action)
        return jax.tree.map(lambda x: x[0], action) if single else action, carry

    def value(
        self,
        obs: Observation,
        carry: ArrayLike | None = None,
        *,
        action_mask: ActionMask = None,
        agent_index: ArrayLike | None = None,
    ) -> np.ndarray:
        """The critic's estimate of the discounted return, in the env's units of reward.

        Args:
            obs: One observation, or a batch.
            carry: From `step`, before this observation.
            action_mask: If the env masks actions, and the observation does not hold the mask.
            agent_index: If the run had --agent_index.
        """
        with jax.default_device(self._device):
            given, single = self._checked_input(
                obs, carry, False, action_mask, agent_index, acts=False
            )
            value = np.asarray(self._value(self._on_device(), given))
        if scaler := self._acting.model.reward_scaler:
            value = value / np.asarray(scaler.scale) + np.asarray(scaler.offset)
        return value[0] if single else value

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write the file that the `export` command would.

        Args:
            path: For the weights, one that ends in .npz. Otherwise the file is ONNX.

        Returns:
            The absolute path.
        """
        kind, out = export.check_output(os.fspath(path), None)
        run = self._current()
        with devices.on_cpu():
            export.write(
                export.Chosen(run.stored, run.team, run.arrays, self._member), run.code, kind, out
            )
        return out

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _checked_input(
        self,
        obs: Observation,
        carry: Memory,
        first: ArrayLike,
        mask: ActionMask,
        agent_index: ArrayLike | None,
        acts: bool = True,
    ) -> tuple[PolicyInput, bool]:
        """The arguments as checked batches, and whether they were for a single slot."""
        flags = self._run.stored.flags
        if mask is None and flags["mask_actions"]:
            mask = masks.find(obs)
        frame: Observation = self._acting.frame_space
        env_space = frame["observation"] if flags["agent_index"] else frame
        wrapper_keys = {"observation", spaces.WORLD_KEY}
        is_wrapped = isinstance(env_space, dict) and env_space.keys() == wrapper_keys
        if is_wrapped and not spaces.has_named_parts(obs):  # As by `spaces.with_world_state`.
            obs = {"observation": obs}
        if flags["agent_index"]:
            if agent_index is None:
                raise UsageError(
                    "This policy was trained with --agent_index, so pass agent_index=..."
                )
            obs = {"agent_index": agent_index, "observation": obs}
        observation, rows = self._batch_of(obs, needs_all=not acts)
        if mask is not None:
            mask = self._mask_of(mask, rows, acts)
        elif self._run.spaces.is_masked and acts:
            raise UsageError(
                "This policy was trained with action masks. Pass action_mask=..., or an "
                "observation that holds one."
            )
        shape = rows or 1, self._acting.carry_width
        if not shape[1]:
            return PolicyInput(observation, mask, None), rows is None
        carry = _array(np.zeros(shape) if carry is None else carry, np.float32)
        if carry.shape != shape:
            raise UsageError("The carry is for another batch size. Start again with carry=None.")
        if np.any(first):
            carry = np.where(np.reshape(first, (-1, 1)), np.float32(0), carry)
        return PolicyInput(observation, mask, carry), rows is None

    def _batch_of(self, obs: Observation, needs_all: bool) -> tuple[Observation, int | None]:
        """The observation with a batch axis, and the size of that if it came with one."""
        space, visible, sizes = self._acting.frame_space, self._acting.actor_space, set()
        if visible is not space and not needs_all:
            assert isinstance(visible, dict)
            is_bare = isinstance(obs, list) or hasattr(obs, "ndim") or sets.is_padded(obs)
            if len(visible) == 1 and is_bare:
                obs = dict.fromkeys(visible, obs)  # The actor's only part, by itself.
            try:  # A critic's memory goes on where its parts are given.
                spaces.map_leaves(lambda *_: None, space, obs, whole_sets=True)
            except UsageError:
                space = visible

        if sets.sizes(space):
            space, obs = self._with_padded_sets(space, obs)

        def batch(path: str, part: spaces.Leaf, value: object) -> Array:
            x = _array(value, part.stored_dtype)
            if part.shape not in (x.shape, x.shape[1:]):
                raise UsageError(
                    f"The {path} has shape {x.shape}; expected {part.shape}, or a batch of those."
                )
            sizes.add(None if x.shape == part.shape else len(x))
            return x.reshape(-1, *part.shape)

        observation = spaces.map_leaves(batch, space, obs)
        if len(sizes) > 1:
            raise UsageError("The parts of the observation differ in their batch size.")
        if all(isinstance(x, np.ndarray) for x in jax.tree.leaves(observation)):
            spaces.check_in_range(space, sets.blanked(space, observation))
        return observation, sizes.pop()

    def _with_padded_sets(
        self, space: spaces.Space, obs: Observation
    ) -> tuple[spaces.Space, Observation]:
        """The observation with no lists of items, and the space that has sets of its sizes."""
        may_grow = self._run.takes_any_set
        obs = sets.map_sets(functools.partial(sets.padded, may_grow=may_grow), space, obs)

        def resized(_: str, part: Any, value: Observation) -> spaces.Space:
            if not (may_grow and spaces.is_set(part)):
                return part
            item = spaces.map_leaves(lambda _, x: sets.one_item(x), part[spaces.ITEMS])
            return sets.space_of(item, np.shape(value[spaces.PRESENT])[-1])

        return spaces.map_leaves(resized, space, obs, whole_sets=True), obs

    def _mask_of(self, mask: ActionMask, rows: int | None, acts: bool) -> Array:
        space = self._acting.model.head.space
        is_split = isinstance(mask, tuple | Mapping) or (rows is None and isinstance(mask, list))
        # Gymnasium gives a mask for each choice.
        parts = [
            _array(x, bool).reshape(rows or 1, -1)
            for x in (masks.parts(space, mask) if is_split else [mask])
        ]
        is_known = all(isinstance(x, np.ndarray) for x in parts)
        joined: ActionMask = np.hstack(parts) if is_known else jnp.hstack(parts)
        masks.check(space, joined.shape[-1])
        if acts and is_known and masks.leaves_no_choice(space, joined).any():
            raise UsageError(masks.EMPTY_MESSAGE)
        return joined


def _array(value: object, dtype: type | np.dtype) -> spaces.AnyArray:
    """In NumPy, unless it is being traced."""
    try:
        return np.asarray(value, dtype)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value, dtype)


def load_policy(
    run_dir: str | os.PathLike[str],
    member: int = 0,
    checkpoint: str | int = "last",
    seed: int = 0,
    *,
    network: object = None,
    agent: object = None,
    trust_code: bool | None = None,
    team: str | None = None,
) -> Policy:
    """One member's policy. It runs on the CPU, needs no env, and imports none of the user's code.

    Args:
        run_dir: The run: a folder, or a `gs://` or `s3://` URL.
        member: Which of its members.
        checkpoint: "last", "best" or a step.
        seed: Seeds the sampling of actions.
        network: The run's own Flax module, in place of the stored policy function. ONNX needs it,
            unless this process trained the run or the module can be imported.
        agent: The run's own agent class, used and needed in the same cases as `network`.
        trust_code: Whether the code that the run names may be imported where the stored function
            cannot serve. By default only if you trained the run on this machine.
        team: Which of the run's teams, if it has several.

    Raises:
        UsageError: If there is no such run, member or checkpoint, or its code is needed.
        RunError: If the checkpoint is damaged.
    """
    with devices.on_cpu():
        code = trained.Code(trust_code, agent, network)
        return Policy(trained.load(run_dir, checkpoint, code, "cpu", team), member, seed)
