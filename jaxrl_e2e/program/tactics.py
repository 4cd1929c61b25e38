"""Choices that change speed but not results. The CPU's figures are measured, the others reasoned."""

import math
from typing import NamedTuple

from jaxrl_e2e import spaces
from jaxrl_e2e.networks.model import Model


class Tactics(NamedTuple):
    act_in_turn: bool  # Members one after another, rather than in one batched product.
    learn_in_turn: bool
    slice_samples: int  # The most samples whose gradient is taken at once.
    unit_samples: int  # The fewest that the pipeline may take at once.
    split_samples: int  # The fewest per minibatch that repay a device's share of the pooling.


def tactics_for(model: Model, weights: int) -> Tactics:
    architecture = model.network.architecture
    inputs = sum(part.size for part in spaces.leaves(architecture.observation_space))
    convolves = architecture.network in ("cnn", "nature", "resnet")
    work = weights + (200 * inputs if convolves else 0)  # Roughly, products per sample.
    if architecture.platform != "cpu":
        least = math.ceil(3e8 / work)
        return Tactics(False, False, max(2**27 // inputs, 1), least, min(least, 1024))
    # Slices keep the activations in the cache.
    most = max(2**16 // inputs, 16) if convolves else 512
    return Tactics(work > 10**5, True, most, min(most, 16), math.ceil(8e6 / work))
