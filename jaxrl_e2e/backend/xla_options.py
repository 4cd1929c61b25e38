"""Options for XLA that are off unless they are asked for."""

import json
import shlex

import jax

from jaxrl_e2e.backend.tuning import CompilerOptions
from jaxrl_e2e.system.errors import UsageError, first_line

DETERMINISTIC: CompilerOptions = {"xla_gpu_deterministic_ops": True}
# By default a loop's body is a CUDA graph, but the host drives the loop. Collectives stay out of
# graphs, where others have seen them hang.
_IN_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
_LOOPS_IN_GRAPHS: CompilerOptions = {
    "xla_gpu_enable_command_buffer": _IN_GRAPHS,
    "xla_gpu_graph_min_graph_size": 1,  # A whole loop counts as one command.
}
# What `benchmark` times, by platform. None is a default until a card has shown it to be faster.
CANDIDATES: dict[str, dict[str, CompilerOptions]] = {
    "gpu": {
        "whole-update graph": _LOOPS_IN_GRAPHS | {"xla_gpu_command_buffer_unroll_loops": True},
        "loops in graphs": _LOOPS_IN_GRAPHS,
        "cuBLAS products": {"xla_gpu_enable_triton_gemm": False},
    },
    "cpu": {"optimisation level 2": {"xla_backend_optimization_level": 2}},
}


def as_flag(options: CompilerOptions) -> str:
    return f"--xla_options={shlex.quote(json.dumps(options))}"


def check(options: CompilerOptions) -> None:
    """Refuse an unknown name or a wrong value now, and not after a long trace."""
    try:
        jax.jit(lambda x: x).lower(0).compile(options)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UsageError(
            f"XLA refuses --xla_options: {first_line(error)}. Correct it, or leave the flag out."
        ) from error
