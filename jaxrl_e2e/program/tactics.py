"""Choices that change speed, not results. The CPU's are measured, the others reasoned."""

import math
import os
from typing import Any, NamedTuple

from jaxrl_e2e import spaces
from jaxrl_e2e.networks.model import Model


class Tactics(NamedTuple):
    act_in_turn: bool  # Members one after another, rather than in one batched product.
    learn_in_turn: bool
    slice_samples: int  # About the most samples whose gradient is taken at once.
    unit_samples: int  # The fewest that the pipeline may take at once.
    split_samples: int  # The fewest per minibatch that repay a device's share of the pooling.
    compiler_options: dict[str, Any]


# Where the cores are taken, or the products tiny, handing work to other threads only costs time.
ONE_THREAD = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
YNNPACK = "xla_cpu_experimental_ynn_fusion_type"  # Which operations go to that library.


def tactics_for(model: Model, weights: int, slots: int) -> Tactics:
    """`slots` counts those of all members that are on the device; 0 for a host env."""
    architecture = model.network.architecture
    inputs = sum(part.size for part in spaces.leaves(architecture.observation_space))
    convolves = architecture.network in ("cnn", "nature", "resnet")
    work = weights + (200 * inputs if convolves else 0)  # Roughly, products per sample.
    if architecture.platform != "cpu":
        least = math.ceil(3e8 / work)
        return Tactics(False, False, max(2**27 // inputs, 1), least, min(least, 1024), {})
    # Slices keep the activations in the cache.
    most = max(2**17 // inputs, 64) if convolves else min(max(2**16 // inputs, 128), 512)
    options: dict[str, Any] = {}
    if "optimization_level" not in os.environ.get("XLA_FLAGS", ""):
        options["xla_backend_optimization_level"] = 1  # As fast to run, and faster to compile.
    if not convolves:  # Use AVX-512 where the CPU has it. Beside convolutions it gains nothing.
        options["xla_cpu_prefer_vector_width"] = 512
    if 0 < slots * work < 2 * 10**5:  # A loop that calls YNNPACK cannot become one kernel.
        options[YNNPACK] = ""
    elif convolves:  # Eigen's convolutions are faster, but its transposed products far slower.
        options[YNNPACK] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    least = min(most, max(weights // 25_000, 16))  # Every unit reads and writes all the weights.
    return Tactics(work > 10**5, True, most, least, math.ceil(8e6 / work), options)
