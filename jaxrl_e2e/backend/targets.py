"""`--target`: devices that are only described, for which the real compiler builds all the same."""

import contextlib
import importlib.util
import math
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from jaxrl_e2e.system.errors import UsageError, first_line, install_hint

MOST_CARDS = 256


class Card(NamedTuple):
    """An NVIDIA card, from its data sheet and the CUDA programming guide."""

    name: str
    capability: str
    multiprocessors: int
    cores_each: int
    shared_kib_each: int
    l2_mib: int
    clock_ghz: float
    memory_gib: int
    gigabytes_per_second: int

    def as_config(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        fields = {
            "name": f'"{self.name}"',
            "cuda_compute_capability": f"{{{self.capability}}}",
            "core_count": self.multiprocessors,
            "fpus_per_core": self.cores_each,
            "shared_memory_per_core": self.shared_kib_each * 2**10,
            "shared_memory_per_block_optin": (self.shared_kib_each - 1) * 2**10,
            "l2_cache_size": self.l2_mib * 2**20,
            "clock_rate_ghz": self.clock_ghz,
            "device_memory_size": self.memory_gib * 2**30,
            "memory_bandwidth": self.gigabytes_per_second * 10**9,
        }
        device = " ".join(f"{name}: {value}" for name, value in (_EVERY_CARD | fields).items())
        return (
            f'platform_name: "CUDA" device_description_str: "{self.name}" '
            f"dnn_version_info {{major: 9 minor: 12}} gpu_device_info {{{device}}}"
        )


_EVERY_CARD: dict[str, object] = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "shared_memory_per_block": 48 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    **{f"block_dim_limit_{axis}": 2**16 - 1 for axis in "yz"},
    **{f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.12.0"',
}
_HOPPER = "major: 9 feature_extension: ACCELERATED_FEATURES"
CARDS = {  # The SXM models.
    "h100": Card("NVIDIA H100", _HOPPER, 132, 128, 228, 50, 1.98, 80, 3350),
    "a100": Card("NVIDIA A100", "major: 8", 108, 64, 164, 40, 1.41, 80, 2039),
}


def card_of(target: str) -> Card | None:
    """None for a TPU topology."""
    return CARDS.get(target.lower().partition(":")[0])


def platform_of(target: str) -> str:
    if card_of(target):
        return "gpu"
    if re.match(r"(?i)(tpu_?)?v?\d+[a-z]*[:=-]", target):
        return "tpu"
    raise UsageError(
        f"--target={target} is not known. Write a card and their number ({', '.join(CARDS)}, "
        "h100:8), or a TPU topology (v5e:2x4)."
    )


def memory_per_device(target: str) -> float:
    """In bytes. JAX takes three quarters of a card's. A TPU's compiler checks for itself."""
    card = card_of(target)
    return 0.75 * card.memory_gib * 2**30 if card else math.inf


def devices(target: str) -> list[jax.Device]:
    """The devices that `--target` names."""
    card = card_of(target)
    return _cards(card, target) if card else _tpu_chips(target)


def _cards(card: Card, target: str) -> list[jax.Device]:
    count = target.partition(":")[2] if ":" in target else "1"
    if not count.isdecimal() or not 1 <= int(count) <= MOST_CARDS:
        raise UsageError(f"--target={target}: after the colon, write 1 to {MOST_CARDS} cards.")
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise UsageError(
            f"--target={target} needs the CUDA compiler, but no card. {install_hint('cuda')}"
        )
    description = topologies.get_topology_desc(
        platform="cuda", target_config=card.as_config(), topology=f"1x1x{int(count)}"
    )
    return list(description.devices)


def _tpu_chips(target: str) -> list[jax.Device]:
    if importlib.util.find_spec("libtpu") is None:
        raise UsageError(f"--target needs the TPU compiler. {install_hint('tpu')}")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # There is no TPU host to ask about itself.
    try:
        return list(topologies.get_topology_desc(target, "tpu").devices)
    except Exception as error:
        raise UsageError(
            f"--target={target} is not a topology that the compiler knows. Write it as v5e:2x4 or "
            f"v4:2x2x1. ({first_line(error)})"
        ) from error


@contextlib.contextmanager
def compiling_for(target: str | None) -> Iterator[None]:
    """Inside, a program with callbacks compiles for a card that is absent.

    To lower a callback JAX asks which kind of GPU is present, and a client that only compiles
    takes no Python functions.
    """
    if not (target and card_of(target)):
        yield
        return
    from jax._src import compiler, xla_bridge

    canonical, compile_and_load = (
        xla_bridge.canonicalize_platform,
        compiler.backend_compile_and_load,
    )

    def as_cuda(platform: str) -> str:
        return "cuda" if platform == "gpu" else canonical(platform)

    def without_callbacks(client: Any, module: Any, devices: Any, options: Any, _: Any) -> Any:
        return compile_and_load(client, module, devices, options, ())

    with (
        mock.patch.object(xla_bridge, "canonicalize_platform", as_cuda),
        mock.patch.object(compiler, "backend_compile_and_load", without_callbacks),
    ):
        yield
