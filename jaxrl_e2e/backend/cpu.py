"""Tuning for the CPU. Its constants are measured, on two cores."""

import math
import os

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxrl_e2e.backend import hardware, resources
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.backend.tuning import CompilerOptions, HostFunction, PerfConfig, Tuning, Workload
from jaxrl_e2e.core.types import Array

XLA_FLAGS: dict[str, str | int] = {  # XLA ignores these as options of one compilation.
    # A loop that touches fewer bytes than this per iteration becomes one kernel, which saves
    # dispatching its dozens of small operations.
    "xla_backend_extra_options": "xla_cpu_small_while_loop_byte_threshold=131072",
    # XLA would abort once a device has waited a minute for another: for a slow simulator, say, or
    # because the process was suspended.
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": 10**6,
    "xla_cpu_collective_call_terminate_timeout_seconds": 10**6,
}
LARGEST_CALLBACK_ARGUMENT = 64_000  # Bytes. One of 128 kB can deadlock.
_ONE_THREAD: CompilerOptions = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
_YNNPACK = "xla_cpu_experimental_ynn_fusion_type"  # Which operations go to that library.
_PRODUCTS_PER_DEVICE = 8e6  # In a gradient step, to repay the device's part of the all-reduce.
_WIDTH_FOR_AMX = 256


class CpuTuning(Tuning):
    """One device per core. Members learn in turn, and in slices, so as to stay in the cache."""

    def configure(self, workload: Workload, axes: MeshAxes | None = None) -> PerfConfig:
        if workload.has_convolutions:
            slice_samples = max(2**17 // workload.inputs, 64)
        else:
            slice_samples = min(max(2**16 // workload.inputs, 128), 512)
        devices = workload.minibatch_samples / math.ceil(_PRODUCTS_PER_DEVICE / workload.products)
        options = _compiler_options(workload)
        # With small products, or a device on every core, more threads only cost time.
        if axes and (devices < 2 * axes.data or 2 * axes.local_devices > resources.usable_cores()):
            options |= _ONE_THREAD
        # Two devices sum far more cheaply than many, unless their callbacks contend for the GIL.
        is_pair_worthwhile = devices >= 1 / 2 and not workload.is_hosted
        return PerfConfig(
            act_in_turn=workload.products > 10**5,
            learn_in_turn=True,
            slice_samples=slice_samples,
            # Every slice reads and writes all the weights.
            overlap_samples=min(slice_samples, max(workload.weights // 25_000, 16)),
            max_data_devices=max(int(devices), 2 if is_pair_worthwhile else 1),
            compiler_options=options,
        )

    def options_for_rare_calls(self) -> CompilerOptions:
        """Optimising would cost more than it saves."""
        plain = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
        return {"xla_backend_optimization_level": 0, **plain}

    def evaluates_in_turn(self, episodes_at_once: int) -> bool:
        return episodes_at_once > 64

    def gains_by_bfloat16(self, width: int) -> bool:
        """Without AMX, converting to and fro costs what the products gain, even with AVX-512's."""
        return width >= _WIDTH_FOR_AMX and "amx_bf16" in hardware.cpu_features()

    def call_host(
        self, function: HostFunction, shapes: list[jax.ShapeDtypeStruct], *arguments: Array
    ) -> list[Array]:
        """On XLA's own buffers, in a twentieth of `io_callback`'s time."""

        def fill(context: object, results: list[object], *given: object) -> None:
            for result, value in zip(results, function(*given), strict=True):
                np.asarray(result)[...] = value

        return buffer_callback(fill, shapes, has_side_effect=True)(*arguments)


def _compiler_options(workload: Workload) -> CompilerOptions:
    options: CompilerOptions = {}
    if "optimization_level" not in os.environ.get("XLA_FLAGS", ""):
        options["xla_backend_optimization_level"] = 1  # As fast to run, and faster to compile.
    if not workload.has_convolutions:  # AVX-512, which gains nothing beside convolutions.
        options["xla_cpu_prefer_vector_width"] = 512
    if not workload.is_hosted and workload.slots * workload.products < 2 * 10**5:
        options[_YNNPACK] = ""  # A loop that calls YNNPACK cannot become one kernel.
    elif workload.has_convolutions:  # Eigen's are faster, but its transposed products far slower.
        options[_YNNPACK] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    return options
