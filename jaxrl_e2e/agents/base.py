"""What every agent is: a frozen dataclass of settings with a few pure methods."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Self, cast

import flax.linen as nn
import jax.numpy as jnp

from jaxrl_e2e import backend
from jaxrl_e2e.agents.common_settings import CommonSettings
from jaxrl_e2e.agents.parts import cloning, minibatches
from jaxrl_e2e.core import schedules, sets, settings, spaces
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.types import (
    AgentState,
    Array,
    Clock,
    Env,
    Inputs,
    Memory,
    Minibatches,
    Noise,
    Observation,
    Params,
    Prediction,
    Record,
    ReplayBuffer,
    Samples,
    Shard,
    Target,
    Trajectory,
)
from jaxrl_e2e.networks import selection, torsos
from jaxrl_e2e.networks.heads import Head, head_for
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError, refuse_unknown

Diagnostics = dict[str, Array]
PER_SLOT = "per_slot"  # The entry of an agent's state of which every slot has its own.
MOST_SIMULATIONS = 4096  # Of a tree search, for one move.
PRIOR_TEMPERATURE = 4.0
_DECAYS = {"adamw": 1e-4, "muon": 0.0}  # The optimisers with weight decay, and optax's default.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agent(CommonSettings):
    """An algorithm, for one member. Most extend `OnPolicyAgent` or `OffPolicyAgent`.

    Every field is a flag. Inside the program, a float field holds one member's traced value.
    Arrays have the axes [T, N, ...]: time, and slots, of which there is one per agent of each env.

    Attributes:
        name: What `--agent` takes for a built-in agent.
        given: The fields that were passed explicitly, rather than left at their defaults.
        is_resumed: Whether its settings come from a stored run.
        starts_trained: Whether its first weights come from `--init_from`, or from pretraining.
        has_critic: Whether a part of the network can make use of `critic_obs`.
        takes_turns: Whether its returns change their sign when the move passes to the opponent.
        usual_memory_length: The most steps that a transformer attends to by default.
    """

    name: ClassVar[str]
    given: ClassVar[frozenset[str]]
    is_resumed: ClassVar[bool] = False
    starts_trained: ClassVar[bool] = False
    has_critic: ClassVar[bool] = True
    takes_turns: ClassVar[bool] = False
    usual_memory_length: ClassVar[int] = 128

    def __new__(cls, **given: object) -> Self:
        refuse_unknown(f"setting of {cls.__name__}", given, settings.describe(cls))
        self = super().__new__(cls)
        object.__setattr__(self, "given", frozenset(given))
        return self

    def replace(self, **values: object) -> Self:
        """A copy of the agent with some fields changed. The values are not checked.

        Args:
            **values: New values by field name. They may be traced.
        """
        changed = copy.copy(self)
        vars(changed).update(values)
        return changed

    def with_floats(self, floats: Mapping[str, object]) -> Self:
        """A copy of the agent with one member's values of the float settings.

        Args:
            floats: By name. Names with a dot, such as env parameters, are ignored.
        """
        return self.replace(**{name: x for name, x in floats.items() if "." not in name})

    # ---- Before the program is built

    @property
    def info_keys(self) -> tuple[str, ...]:
        """The entries of the env's `info` that `Trajectory.info` must hold. They are logged too.

        It is read before `resolve`, since the env is opened with them.
        """
        return ()

    def resolve(self, env: Env) -> Self:
        """Fill in the settings that depend on others or on the env, and refuse what cannot work.

        Args:
            env: Read its `observation_space`, `action_space` and `num_agents`.

        Returns:
            The result of `super().resolve(env)`, perhaps with other fields by `replace`.
        """
        for name, built_in in settings.describe(Agent).items():
            if built_in.choices:  # A subclass may have declared others.
                built_in.read(getattr(self, name))
        if env.has_turns and not self.takes_turns:
            raise UsageError(
                f"{type(self).__name__}'s targets do not change their sign when the move passes to "
                "the opponent, so it cannot learn a game of turns. Use a built-in agent."
            )
        if self.search_simulations:
            cast(ProgramEnv, env).as_model()
        length = self.rollout_length or (self.batch_size or 128 * self.num_envs) // self.num_envs
        if self.batch_size not in (None, length * self.num_envs):
            raise UsageError(
                f"--batch_size={self.batch_size} is not --num_envs={self.num_envs} times "
                + (f"--rollout_length={length}" if self.rollout_length else "a whole number")
                + f". Use --batch_size={max(length, 1) * self.num_envs}, or change --num_envs."
            )
        if self.critic_obs and not self.has_critic and "critic_obs" in self.given:
            raise UsageError(
                f"{type(self).__name__} acts by its action values, so it has no separate critic. "
                "Use --drop_obs in place of --critic_obs, or --agent=ppo, impala or sac."
            )
        if not self.item_sizes and sets.sizes(env.observation_space):
            raise UsageError("A set needs a layer for its items. Give one, as --item_sizes=32.")
        critic_obs = selection.choose_critic_obs(self.critic_obs, env.observation_space)
        network = selection.choose_network(self.network, env.observation_space)
        sizes = torsos.HIDDEN_SIZES.get(network, ()) if isinstance(network, str) else ()
        return self.replace(
            rollout_length=length,
            batch_size=length * self.num_envs,
            network=network,
            hidden_sizes=sizes if self.hidden_sizes is None else self.hidden_sizes,
            activation=self.activation or ("tanh" if network == "mlp" else "relu"),
            critic_obs=critic_obs,
            memory_length=self._resolve_memory_length(env),
            **self._resolve_optimizer(),
        )

    def _resolve_memory_length(self, env: Env) -> int | None:
        if self.memory == "none" and self.memory_layers > 1 and "memory_layers" in self.given:
            raise UsageError("--memory_layers needs a --memory. Add one, or leave it out.")
        if self.memory == "transformer":
            return self.memory_length or min(env.time_limit or 2**31, self.usual_memory_length)
        if self.memory_length and "memory_length" in self.given:
            raise UsageError(
                "--memory_length needs --memory=transformer. Add that, or leave it out."
            )
        return None

    def _resolve_optimizer(self) -> dict[str, object]:
        """The optimiser's settings that depend on others, by name. It refuses what cannot work."""
        if not isinstance(self.optimizer, str) and not callable(self.optimizer):
            raise UsageError(
                "optimizer takes a function of the learning rate, such as optax.lion or "
                "lambda rate: optax.adamw(rate, b2=0.95), and not the transformation itself."
            )
        usual_decay = _DECAYS.get(self.optimizer) if isinstance(self.optimizer, str) else None
        if usual_decay is None and self.weight_decay and "weight_decay" in self.given:
            raise UsageError("--weight_decay needs --optimizer=adamw or muon.")
        if self.lr_schedule == "adaptive" and self.kl_target is None:
            raise UsageError("--lr_schedule=adaptive needs PPO, with a --target_kl such as 0.01.")
        has_schedule = any(map(schedules.is_schedule, settings.swept(self.learning_rate)))
        if has_schedule and "lr_schedule" in self.given and self.lr_schedule != "constant":
            raise UsageError(
                f"--learning_rate has a schedule, so leave out --lr_schedule={self.lr_schedule}."
            )
        return {
            "weight_decay": usual_decay if self.weight_decay is None else self.weight_decay,
            "lr_schedule": "constant" if has_schedule else self.lr_schedule,
        }

    def model(
        self, observation_space: spaces.Space, action_space: spaces.ActionSpace, platform: str
    ) -> Model:
        """Build the agent's network for these spaces. Call it on the result of `resolve`.

        Args:
            observation_space: Of one slot.
            action_space: Of one slot.
            platform: "cpu", "gpu" or "tpu", for which the layers are tuned, or "portable".

        Returns:
            The `Model` around the module from `build_network`. It holds no weights.
        """
        assert self.hidden_sizes is not None
        assert self.activation is not None
        is_named = isinstance(self.network, str) and usercode.is_users(self.network)
        architecture = torsos.Architecture(
            observation_space=observation_space,
            network=usercode.load(self.network) if is_named else self.network,
            hidden_sizes=tuple(self.hidden_sizes),
            activation=self.activation,
            layer_norm=self.layer_norm,
            memory=self.memory,
            memory_size=self.memory_size,
            dtype=jnp.dtype(self.precision_on(platform)),
            platform=platform,
            critic_obs=selection.critic_paths(observation_space, self.critic_obs or ()),
            scale_float_images=self.scale_float_images,
            convolve_stacks=self.convolve_stacks,
            memory_layers=self.memory_layers,
            memory_length=self.memory_length or 0,
            item_sizes=tuple(self.item_sizes),
        )
        head = head_for(action_space, platform)
        network = self.build_network(architecture, head)
        if not isinstance(network, nn.Module):
            raise UsageError(
                f"{type(self).__name__}.build_network must return an instance of a Flax linen "
                f"module, not {network!r:.60}."
            )
        return Model(network, architecture, head)

    def precision_on(self, platform: str) -> str:
        """What `--precision` comes to on this machine. Call it on the result of `resolve`.

        Args:
            platform: As for `model`.
        """
        if self.precision != "auto":
            return self.precision
        width = selection.square_layer_width(self.network, self.hidden_sizes or ())
        return "bfloat16" if backend.tuning_for(platform).gains_by_bfloat16(width) else "float32"

    def build_network(self, architecture: torsos.Architecture, head: Head) -> nn.Module:
        """A Flax module from `Inputs` to a `Prediction`.

        One with a memory of its own also has `initial_memory(n)`, which gives any pytree [n, ...].

        Args:
            architecture: The network settings. Pass it to `Torso`.
            head: For the action space: its `size`, and its `logits`, `distribution` and `sample`.
        """
        raise self._missing("build_network(self, architecture, head)")

    def init_params(self, model: Model, inputs: Inputs) -> Params:
        """The first weights, as a dict of groups. Add entries for further networks to learn.

        Args:
            model: The member's network. Take random numbers from `model.key`.
            inputs: [1, N, ...] The first observations, not normalised.
        """
        return model.init(model.key, inputs)

    def adopt(self, params: Params) -> Params:
        """The first weights, given those of `--init_from`. By default they stay as they are.

        Args:
            params: The source's.
        """
        return params

    def _missing(self, method: str) -> UsageError:
        return UsageError(f"{type(self).__name__} must define {method}.")

    # ---- Acting

    def noise(self, head: Head, key: Array, length: int, clock: Clock) -> Noise:
        """One slot's randomness for some steps: [length, ...]. All zeros must act greedily.

        Args:
            head: Its `noise` is the default: standard normal for a box, and else Gumbel.
            key: A random key.
            length: Of the rollout.
            clock: How far training has come.
        """
        return head.noise(key, length)

    def act(
        self, model: Model, params: Params, inputs: Inputs, noise: Noise
    ) -> tuple[Array, Record, Memory]:
        """Choose the actions of one step. By default they are sampled from the network's logits.

        Args:
            model: The member's network.
            params: Its weights.
            inputs: [1, N, ...] The observations, not normalised, with any mask and memory.
            noise: [1, N, ...] From `noise`.

        Returns:
            The actions [1, N, ...], what to keep as `Trajectory.record`, and the next memory.
            Discrete actions count from 0, and the bounds of a box lie at -1 and 1.
        """
        out = model(params, inputs)
        return model.head.sample(out.logits, noise), Prediction(out.logits, out.value), out.memory

    @property
    def search_simulations(self) -> int:
        """With any, a tree search chooses each move in training, in place of `noise` and `act`.

        The network's logits and value guide it, and `Trajectory.record` is a `Plan`.
        """
        return 0

    def prior_logits(self, logits: Array) -> Array:
        """Where a tree search looks first. By default, a flatter version of the policy.

        A trained policy is too sure of itself to let a search find its mistakes.

        Args:
            logits: [T, N, ...] The network's, for discrete actions.
        """
        return logits / PRIOR_TEMPERATURE

    def is_warming_up(self, clock: Clock) -> Array | None:
        """Whether this update only collects data: at random, unless the weights start trained.

        Args:
            clock: How far training has come.

        Returns:
            A boolean scalar, or None if the agent has no warm-up.
        """
        return None

    # ---- Learning

    def adapt(self, model: Model, trajectory: Trajectory, shard: Shard) -> dict[str, Array]:
        """Float settings that follow the run's data. They hold for one update's learning.

        Args:
            model: The member's network.
            trajectory: As for `prepare`.
            shard: As for `prepare`.

        Returns:
            Scalars by the name of a float field. Each is logged as adapted_NAME.
        """
        return {}

    def prepare(
        self, model: Model, params: Params, trajectory: Trajectory, shard: Shard
    ) -> tuple[Minibatches, Diagnostics]:
        """Turn a rollout into minibatches. Statistics across samples are computed here.

        Args:
            model: The member's network.
            params: Its weights, before this update's gradient steps.
            trajectory: This device's part of the rollout.
            shard: For means over all parts, and for random keys.

        Returns:
            The result of `make_minibatches`, and a dict of scalars to log.
        """
        raise self._missing("prepare(self, model, params, trajectory, shard)")

    def make_minibatches(self, data: Samples, shard: Shard) -> Minibatches:
        """The minibatches of an update. By default there is one, of all slots' whole rollouts.

        Args:
            data: A named tuple of arrays [T, N, ...], with a field `valid`.
            shard: As `prepare` got it.
        """
        data = minibatches.checked(self, data)
        return minibatches.epochs(data, shard, num_epochs=1, num_minibatches=1, keep_sequences=True)

    def loss(self, model: Model, params: Params, batch: Samples) -> tuple[Array, Diagnostics]:
        """The loss of each sample. Override it to change the algorithm.

        Args:
            model: The member's network, with the `clock`, a `key` and the gradient `step`.
            params: The weights to differentiate.
            batch: A slice of a minibatch, as a named tuple of arrays [L, B, ...].

        Returns:
            The loss and a dict of diagnostics to log, each shaped as `batch.valid`. The learner
            averages them over the valid samples.
        """
        raise self._missing("loss(self, model, params, batch)")

    def loss_weight(self, batch: Samples) -> Array | float:
        """What each sample's loss is multiplied by in the gradient. By default 1.

        Args:
            batch: As for `loss`.
        """
        return 1.0

    def observations_to_normalize(self, observation: Observation) -> list[Observation]:
        """What the normalisers learn from. It should cover all that the loss shows the network.

        Args:
            observation: [T, N, ...] A rollout's.
        """
        return [observation]

    def learning_rates(self) -> Mapping[str, float]:
        """Learning rates by the name of a top-level group of weights.

        A group that is left out uses `learning_rate`.
        """
        return {}

    def trainable(self, step: Array) -> Mapping[str, Array | bool]:
        """Which top-level groups of weights a gradient step may change.

        Args:
            step: The number of the gradient step within the run.

        Returns:
            A boolean by group name. False freezes the group and its optimiser state for this step.
            A group that is left out always learns.
        """
        return {}

    def constrain(self, params: Params) -> Params:
        """Project the weights, at the start and after each gradient step. By default, do nothing.

        Args:
            params: As the optimiser left them.

        Returns:
            The weights to keep, with the same structure and shapes.
        """
        return params

    @property
    def kl_target(self) -> float | None:
        """The target for the loss's diagnostic `approx_kl`, or None for no target.

        An update stops above it. With `lr_schedule="adaptive"`, it steers the learning rate.
        """
        return None

    @property
    def value_range(self) -> tuple[float, float] | None:
        """The bounds within which normalised rewards must keep the discounted return, if any."""
        return None

    # ---- Learning from `--demonstrations`, before any env step

    def pretraining_minibatches(self, model: Model, shard: Shard, steps: int) -> Minibatches:
        """The data of some gradient steps. By default, `Transitions` that are fit for cloning.

        Args:
            model: The member's network.
            shard: With the `logs`.
            steps: How many gradient steps.
        """
        return cloning.draw(model, shard, steps, self.rollout_length or 1)

    def pretraining_loss(
        self, model: Model, params: Params, batch: Samples
    ) -> tuple[Array, Diagnostics]:
        """As `loss`. By default it clones the logged actions.

        Args:
            model: As for `loss`.
            params: As for `loss`.
            batch: A slice of one of the `pretraining_minibatches`.
        """
        return cloning.loss(self, model, params, batch), {}

    # ---- State that no gradient changes

    def init_state(self, model: Model, params: Params, inputs: Inputs) -> dict[str, AgentState]:
        """The first `model.state`: a dict of pytrees that changes once per rollout.

        Every slot gets a copy of the entry "per_slot". That is then [N, ...], is there only in
        `update_state` and `prepare`, and starts again when the envs do.

        Args:
            model: The member's network. Take random numbers from `model.key`.
            params: The first weights.
            inputs: [1, N, ...] For their shapes.
        """
        return {}

    def update_state(
        self, model: Model, params: Params, trajectory: Trajectory, shard: Shard
    ) -> dict[str, AgentState]:
        """The next `model.state`, which `prepare` then sees.

        Args:
            model: With the state so far.
            params: The weights.
            trajectory: As for `prepare`.
            shard: As for `prepare`.
        """
        return model.state

    def init_target(self, params: Params) -> Target:
        """The first `model.target`: a pytree that changes with each gradient step.

        Args:
            params: The first weights.
        """
        return None

    def update_target(self, params: Params, target: Target, step: Array) -> Target:
        """The next `model.target`.

        Args:
            params: The weights after a gradient step.
            target: From before it.
            step: Its number within the run.
        """
        return target

    def init_replay(self, example: Trajectory) -> ReplayBuffer:
        """An empty replay buffer, or None if the agent has none.

        Args:
            example: A rollout, for its shapes and dtypes.

        Returns:
            A pytree of arrays [rows, N, ...]. Each slot's part stays on the device of its env.
        """
        return None

    def update_replay(
        self, replay: ReplayBuffer, trajectory: Trajectory, clock: Clock
    ) -> ReplayBuffer:
        """Add a rollout to the replay buffer.

        Args:
            replay: From `init_replay` or the last call.
            trajectory: The rollout to add.
            clock: How far training has come.

        Returns:
            The new buffer, which `prepare` sees as `shard.replay`.
        """
        return replay

    @property
    def replay_feedback(self) -> str | None:
        """The name of a diagnostic of the loss that `revise_replay` needs, or None to skip that."""
        return None

    def revise_replay(
        self, replay: ReplayBuffer, data: Samples, feedback: Array, clock: Clock
    ) -> ReplayBuffer:
        """The replay buffer after an update's gradient steps.

        Args:
            replay: From `update_replay`.
            data: [L, columns, ...] The data of this update's minibatches.
            feedback: [L, columns] Each sample's `replay_feedback`. NaN if no step has used it.
            clock: How far training has come.
        """
        return replay
