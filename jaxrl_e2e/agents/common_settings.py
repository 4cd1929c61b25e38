"""The settings that every agent has."""

import dataclasses
import functools
from typing import Any

from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.networks import memory, torsos

_rollout = functools.partial(setting, group="Rollout")
_update = functools.partial(setting, group="Update")
_normalizers = functools.partial(setting, group="Normalisers")
_network = functools.partial(setting, group="Network")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """The fields of `Agent`. Each is a flag."""

    num_envs: int = _rollout(8, "Envs per member, over the whole mesh.", low=1, high=2**24)
    rollout_length: int | None = _rollout(
        None, "Steps of each env per update. If unset: 128, or 8 with a replay.", low=1
    )
    batch_size: int | None = _rollout(
        None, "Env steps per update, in place of --rollout_length.", low=1
    )
    policy_lag: int = _rollout(0, "How many updates old the acting weights are.", low=0, high=1)
    noise_hold: float | None = _rollout(
        None,
        "Early in the run, exploration noise is held for up to about this many steps of a "
        "rollout. If unset, it is new in each step.",
        low=1,
    )

    minibatch_size: int | None = _update(None, "Samples per gradient step.", low=1, high=2**31 - 1)
    optimizer: Any = _update(
        "adam",
        "A name, or file.py:attr for a function from the learning rate to an optax transformation.",
        choices=("adam", "adamw", "muon", "radam", "rmsprop", "sgd"),
    )
    weight_decay: float | None = _update(
        None, "For adamw and muon. If unset: 1e-4 and 0, as in optax.", low=0
    )
    optimizer_epsilon: float = _update(
        1e-5, "The optimiser's epsilon, added outside the root.", above=0
    )
    learning_rate: float = _update(3e-4, "The learning rate at the start.", low=0)
    lr_schedule: str = _update(
        "linear",
        "linear and cosine fall to zero; adaptive steers PPO's rate toward --target_kl.",
        choices=("linear", "cosine", "constant", "adaptive"),
    )
    lr_warmup_steps: int = _update(0, "Env steps over which the learning rate rises.", low=0)
    schedule_steps: int | None = _update(
        None, "Env steps until schedules end. Default: --total_steps.", low=1
    )
    max_grad_norm: float = _update(0.5, "Clip the gradient to this norm; 0 for never.", low=0)
    loss_reduction: str = _update(
        "mean", "How the losses of a minibatch's samples combine.", choices=("mean", "sum")
    )
    gamma: float = _update(0.99, "The discount factor.", low=0, high=1)
    pretrain_steps: int | None = _update(
        None,
        "Gradient steps on the --demonstrations before any env step. If unset: 2000, or with "
        "--total_steps=0, 20000.",
        low=0,
        high=2**30,
    )
    pretrain_learning_rate: float | None = _update(
        None, "Replaces --learning_rate in those steps, and falls to zero over them.", low=0
    )

    normalize_obs: bool = _normalizers(False, "Standardise each element of the observation.")
    normalize_booleans: bool = _normalizers(False, "Standardise parts that hold only 0 and 1, too.")
    obs_epsilon: float = _normalizers(0.0, "Added to each element's variance.", low=0)
    pixel_epsilon: float | None = _normalizers(
        None, "Added to each pixel's variance, as a share of the largest in its channel.", low=0
    )
    obs_clip: float | None = _normalizers(
        None,
        "Clip standardised observations to this size. If unset, they are compressed beyond 10.",
        above=0,
    )
    scale_float_images: bool = _normalizers(
        True, "If they are not standardised, scale floats from 0 to 255 as bytes are."
    )
    normalize_reward: bool = _normalizers(
        False, "Divide rewards by the standard deviation of discounted returns."
    )
    network: Any = _network(
        "auto", "auto, mlp, residual, cnn, small_nature, nature, resnet or file.py:attr."
    )
    hidden_sizes: tuple[int, ...] | None = _network(
        None, "Dense layers, as 64,64 or 64x64. Default: the network's own.", low=1, high=2**20
    )
    activation: str | None = _network(
        None,
        "Of hidden layers. If unset: tanh for mlp, else relu.",
        choices=tuple(torsos.ACTIVATIONS),
    )
    convolve_stacks: bool = _network(
        True, "Convolve an observation with four axes, as a stack of images."
    )
    layer_norm: bool = _network(False, "Apply layer normalisation before each activation.")
    item_sizes: tuple[int, ...] = _network(
        (32, 32), "The dense layers that read each item of a set.", low=1, high=2**16
    )
    memory: str = _network("none", "Layers that remember the episode.", choices=memory.KINDS)
    memory_size: int = _network(64, "Units of each of those layers.", low=1, high=2**16)
    memory_layers: int = _network(1, "How many of them are stacked.", low=1, high=64)
    memory_length: int | None = _network(
        None,
        "The past steps that a transformer attends to. If unset: the time limit, up to 128, or 16 "
        "with a replay.",
        low=1,
        high=4096,
    )
    precision: str = _network(
        "auto",
        "The dtype in which torsos compute. auto is bfloat16 where that is known to be faster.",
        choices=("auto", "float32", "bfloat16"),
    )
    critic_obs: tuple[str, ...] | None = _network(
        None,
        "Parts of a dict observation that only the critic sees. If unset: privileged_state and "
        "world_state.",
    )
